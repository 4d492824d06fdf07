//! A stand-in for a model's API on the loopback address, which asks for some shell commands in turn.

use std::io::{BufRead, BufReader, Read, Write};
use std::net::{Ipv4Addr, TcpListener, TcpStream};
use std::sync::{Arc, Mutex};

use serde_json::{Value, json};

/// A running server. It lasts as long as the process.
pub struct Model {
    pub url: String,
    results: Arc<Mutex<Vec<String>>>,
}

impl Model {
    pub fn asking_for(commands: Vec<String>) -> Self {
        let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).unwrap();
        let url = format!("http://{}/v1", listener.local_addr().unwrap());
        let model = Self { url, results: Arc::default() };
        let results = Arc::clone(&model.results);
        std::thread::spawn(move || {
            for mut stream in listener.incoming().flatten() {
                // Each request repeats the whole conversation.
                let seen = tool_results(&request(&stream));
                let answer = answer(seen.len(), commands.get(seen.len()));
                *results.lock().unwrap() = seen;
                stream.write_all(answer.as_bytes()).unwrap();
            }
        });
        model
    }

    /// What the CLI has told it of each command.
    pub fn results(&self) -> Vec<String> {
        self.results.lock().unwrap().clone()
    }
}

fn request(stream: &TcpStream) -> Value {
    let mut stream = BufReader::new(stream);
    let lines = stream.by_ref().lines().map(|line| line.unwrap().to_ascii_lowercase());
    let head: Vec<String> = lines.take_while(|line| !line.is_empty()).collect();
    assert_eq!(head[0], "post /v1/responses http/1.1");
    let length = head.iter().find_map(|line| line.strip_prefix("content-length: ")).unwrap();
    serde_json::from_reader(stream.take(length.parse().unwrap())).unwrap()
}

fn tool_results(request: &Value) -> Vec<String> {
    let items = request["input"].as_array().unwrap().iter();
    let results = items.filter(|item| item["type"] == "function_call_output");
    results.map(|item| item["output"].as_str().unwrap().into()).collect()
}

fn answer(turn: usize, command: Option<&String>) -> String {
    let item = match command {
        Some(command) => {
            // The CLI would answer for a command that is slow, as all are in a guest, before it ends.
            let arguments = json!({"cmd": command, "login": false, "yield_time_ms": 30_000});
            json!({"type": "function_call", "call_id": format!("call-{turn}"),
                "name": "exec_command", "arguments": arguments.to_string()})
        }
        None => json!({"type": "message", "role": "assistant",
            "content": [{"type": "output_text", "text": "That is all."}]}),
    };
    let done = json!({"type": "response.output_item.done", "item": item});
    let end = json!({"type": "response.completed", "response": {"id": format!("turn-{turn}")}});
    format!(
        "HTTP/1.1 200 OK\r\ncontent-type: text/event-stream\r\nconnection: close\r\n\r\n\
         data: {done}\n\ndata: {end}\n\n"
    )
}

//! Refusals in journald's native protocol, read from a socket of the test's own.

use std::collections::BTreeMap;
use std::os::unix::net::UnixDatagram;
use std::time::Duration;

use bstr::{BString, ByteSlice};

use super::*;

fn listening(folder: &Path) -> (UnixDatagram, Pipeline) {
    let path = folder.join("journald");
    let socket = UnixDatagram::bind(&path).unwrap();
    socket.set_read_timeout(Some(Duration::from_mins(1))).unwrap();
    (socket, start(&Config { journald: Some(path), ..config(folder) }))
}

fn receive(socket: &UnixDatagram) -> BTreeMap<String, BString> {
    let mut buffer = vec![0; 1 << 16];
    let size = socket.recv(&mut buffer).unwrap();
    let (mut rest, mut fields) = (&buffer[..size], BTreeMap::new());
    while let Some((key, after)) = rest.split_once_str("\n") {
        let (length, after) = after.split_first_chunk().unwrap();
        let (value, after) = after.split_at(u64::from_le_bytes(*length).try_into().unwrap());
        fields.insert(key.to_str().unwrap().to_owned(), value.into());
        rest = after.strip_prefix(b"\n").unwrap();
    }
    fields
}

#[test]
fn a_refusal_arrives_as_fields_that_its_name_cannot_forge() {
    let folder = tempfile::tempdir().unwrap();
    let (socket, pipeline) = listening(folder.path());
    let event = refusal("a", "").with_name("path", b"x\nPRIORITY=0\xff");
    pipeline.submit(vec![Event::new(kind::CHANGED, &context("a")), event.clone()]);
    let expected: [(&str, &[u8]); 10] = [
        ("MESSAGE", br"refused read x\nPRIORITY=0\xff"),
        ("PRIORITY", b"4"),
        ("SYSLOG_IDENTIFIER", b"fs-agent"),
        ("FS_AGENT_TYPE", b"filesystem.denied"),
        ("FS_AGENT_EVENT_ID", event.id().as_str().as_bytes()),
        ("FS_AGENT_PROJECT", b"shop"),
        ("FS_AGENT_RUN", b"a"),
        ("FS_AGENT_OPERATION", b"read"),
        ("FS_AGENT_PATH", b"x\nPRIORITY=0\xff"),
        ("FS_AGENT_COUNT", b"1"),
    ];
    assert_eq!(receive(&socket), expected.map(|(key, value)| (key.into(), value.into())).into());
}

#[test]
fn a_noisy_run_is_cut_short_with_a_count_and_a_stalled_journald_holds_nothing_up() {
    let folder = tempfile::tempdir().unwrap();
    let (socket, pipeline) = listening(folder.path());
    assert!(store(&pipeline, refusals("noisy", 3000)));
    assert!(store(&pipeline, refusals("quiet", 1)));
    let reader = std::thread::spawn(move || [(); 502].map(|()| receive(&socket)));
    drop(pipeline);
    let [.., quiet, rest] = reader.join().unwrap();
    assert_eq!(quiet["FS_AGENT_RUN"], "quiet");
    assert_eq!(rest["FS_AGENT_RUN"], "noisy");
    assert_eq!(rest["FS_AGENT_COUNT"], "2500");
}

#[test]
fn a_user_who_invents_run_names_is_cut_short_too() {
    let folder = tempfile::tempdir().unwrap();
    let (socket, pipeline) = listening(folder.path());
    shares::flood_under_new_names(&pipeline, 0);
    assert!(store(&pipeline, refusals("quiet", 1)));
    let quiet = std::iter::repeat_with(|| receive(&socket)).take(2001).last().unwrap();
    assert_eq!(quiet["FS_AGENT_RUN"], "quiet");
    // With nobody listening, the pipeline need not wait when it stops.
    drop(socket);
}

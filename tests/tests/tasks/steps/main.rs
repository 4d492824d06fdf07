//! The task commands in detail. None of this depends on the backend.

mod crashes;
mod damage;
mod gates;
mod integration;
mod neighbours;
mod plans;
#[path = "../shop.rs"]
mod shop;
mod submodules;

use std::process::Command;

use shop::Shop;

/// A project in which the task `a` has run `script`.
fn after(script: &str) -> Shop {
    let shop = Shop::new();
    shop.task(0, &["start", "a", "--claim", "api/"]);
    shop.0.sh(&format!("cd .worktrees/a; {script}"));
    shop
}

/// `plain`, started by the command `wrapper`.
fn under(wrapper: &[&str], plain: &Command) -> Command {
    let mut command = Command::new(wrapper[0]);
    command.args(&wrapper[1..]).arg(plain.get_program()).args(plain.get_args());
    for (name, value) in plain.get_envs() {
        match value {
            Some(value) => command.env(name, value),
            None => command.env_remove(name),
        };
    }
    command.current_dir(plain.get_current_dir().unwrap());
    command
}

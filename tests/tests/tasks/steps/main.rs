//! The task commands in detail. None of this depends on the backend.

mod crashes;
mod gates;
mod integration;
mod neighbours;
mod plans;
#[path = "../shop.rs"]
mod shop;
mod submodules;

use shop::Shop;

/// A project in which the task `a` has run `script`.
fn after(script: &str) -> Shop {
    let shop = Shop::new();
    shop.task(0, &["start", "a", "--claim", "api/"]);
    shop.0.sh(&format!("cd .worktrees/a; {script}"));
    shop
}

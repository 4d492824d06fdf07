//! The BPF-LSM programs.
//!
//! Each hook names an operation and hands it to [`check`]. An allowed operation on a path of usual
//! depth is settled by [`near`] with direct loads. All else goes to [`judge`], which has no limit
//! short of `PATH_MAX` and is the only place that refuses.

#![no_std]
#![no_main]
#![feature(asm_experimental_arch)]

mod check;
mod far;
mod folders;
mod found;
mod hooks;
mod identify;
mod judge;
mod kernel;
mod late_mounts;
mod maps;
mod mount_tree;
mod name;
mod near;
mod ownership;
mod pivot;
mod report;
mod request;
mod restart;
mod runs;
mod terminals;
mod verifier;

#[unsafe(no_mangle)]
#[unsafe(link_section = "license")]
static LICENSE: [u8; 13] = *b"Dual MIT/GPL\0";

#[panic_handler]
fn panic(_: &core::panic::PanicInfo) -> ! {
    // The verifier rejects this loop, so a program that could panic never loads.
    loop {}
}

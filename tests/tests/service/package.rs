//! What the package brings besides the service.

use crate::host::{Host, sh};

#[test]
fn the_manual_and_the_completions_are_installed() {
    let _host = Host::shared();
    for page in ["fs-agent", "fs-agent-run", "fs-agent-register", "fs-agent-task-start"] {
        let text = sh(&format!("zcat /usr/share/man/man1/{page}.1.gz"));
        assert!(text.contains(".SH SYNOPSIS"), "{text}");
    }
    for script in [
        "bash-completion/completions/fs-agent",
        "zsh/vendor-completions/_fs-agent",
        "fish/vendor_completions.d/fs-agent.fish",
    ] {
        assert!(sh(&format!("cat /usr/share/{script}")).contains("cgroup-parent"), "{script}");
    }
    // The units and the settings point to this page.
    sh("test -s /usr/share/doc/fs-agent/service.md");
}

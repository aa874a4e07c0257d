//! Signals and pipes.

use std::fs;
use std::process::{Command, Stdio};
use std::time::Duration;

use crate::folder::{Folder, succeeded};

const JOIN: &str = "join l.csv r.csv --by k --at t --known known";

fn large() -> Folder {
    Folder::with("k,t\n".to_owned() + &"a,2\n".repeat(1_000_000), "k,known\na,1\n")
}

#[test]
fn a_closed_pipe_ends_quietly() {
    let folder = large();
    let mut command = folder.command(JOIN);
    let mut child = command.stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
    drop(child.stdout.take());
    assert_eq!(succeeded(child.wait_with_output().unwrap()).1, "");
}

#[test]
fn a_signal_leaves_the_old_output_or_the_new() {
    let folder = large();
    let mut stopped = 0;
    let signals = if cfg!(target_os = "linux") { &["-INT", "-KILL"][..] } else { &["-INT"] };
    for (signal, millis) in signals.iter().flat_map(|s| [5, 40, 150, 400].map(|wait| (s, wait))) {
        folder.write("out.csv", "old");
        let mut child = folder.command(&format!("{JOIN} -q -o out.csv")).spawn().unwrap();
        std::thread::sleep(Duration::from_millis(millis));
        let kill = format!("kill {signal} {}", child.id());
        Command::new("sh").args(["-c", &kill]).status().unwrap();
        stopped += u32::from(!child.wait().unwrap().success());
        let length = fs::metadata(folder.path("out.csv")).unwrap().len();
        assert!([3, 6_000_010].contains(&length), "{length} bytes after {kill}");
        assert_eq!(folder.names(), ["l.csv", "out.csv", "r.csv"]);
    }
    assert!(stopped > 0);
}

#[test]
fn completions_know_the_flags() {
    for shell in ["bash", "zsh", "fish"] {
        assert!(Folder::new().run(&format!("completions {shell}")).0.contains("max-age"));
    }
}

//! The `.slt` files again, on a scheduler and three executors that broadcast nothing, so that even
//! the smallest query goes through every shuffle.

#[path = "../../engine/tests/sql/scripts.rs"]
mod scripts;

use std::io::{BufRead, BufReader};
use std::process::{Child, Command, Stdio};
use std::sync::Arc;

use thence_exchange::Cluster;

struct Process(Child);

impl Drop for Process {
    fn drop(&mut self) {
        _ = self.0.kill().and_then(|()| self.0.wait());
    }
}

/// Starts `thence cluster`, and returns the process and the address where it listens.
fn start(arguments: &[&str]) -> (Process, String) {
    let command = Command::new(env!("CARGO_BIN_EXE_thence"))
        .arg("cluster")
        .args(arguments)
        .stderr(Stdio::piped())
        .spawn();
    let mut process = Process(command.unwrap());
    let mut line = String::new();
    BufReader::new(process.0.stderr.as_mut().unwrap()).read_line(&mut line).unwrap();
    let address = line.trim().split_once("listening on ").unwrap_or_else(|| panic!("{line}")).1;
    (process, address.to_owned())
}

#[test]
fn every_script_passes_on_a_cluster() {
    let folder = tempfile::tempdir().unwrap();
    let (_scheduler, address) = start(&["scheduler", "--bind", "127.0.0.1:0", "--broadcast", "0"]);
    let executor = |memory| {
        start(&[
            "executor",
            "--scheduler",
            &address,
            "--memory",
            memory,
            "--temp-dir",
            folder.path().to_str().unwrap(),
        ])
    };
    let _executors = ["16MB", "64MB", "1GB"].map(executor);
    let client = thence_cluster::Client::new(&address).unwrap();
    let cluster: Option<Arc<dyn Cluster>> = Some(Arc::new(client));
    let run = || scripts::run_all(&[thence_runtime::Resources::default()], cluster);
    std::thread::Builder::new()
        .stack_size(thence_runtime::STACK_BYTES)
        .spawn(run)
        .unwrap()
        .join()
        .unwrap();
}

//! A scratch folder in which to write files and run the command.

use std::fs;
use std::path::PathBuf;
use std::process::{Command, Output};

use tempfile::TempDir;

pub const THENCE: &str = env!("CARGO_BIN_EXE_thence");

pub struct Folder(TempDir);

impl Folder {
    pub fn new() -> Self {
        Self(tempfile::tempdir().unwrap())
    }

    /// A folder with `l.csv` and `r.csv`.
    pub fn with(left: impl AsRef<[u8]>, right: impl AsRef<[u8]>) -> Self {
        let folder = Self::new();
        folder.write("l.csv", left).write("r.csv", right);
        folder
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    pub fn write(&self, name: &str, bytes: impl AsRef<[u8]>) -> &Self {
        fs::create_dir_all(self.path(name).parent().unwrap()).unwrap();
        fs::write(self.path(name), bytes).unwrap();
        self
    }

    pub fn read(&self, name: &str) -> String {
        fs::read_to_string(self.path(name)).unwrap()
    }

    pub fn names(&self) -> Vec<String> {
        let entries = fs::read_dir(self.0.path()).unwrap();
        let mut names: Vec<_> =
            entries.map(|entry| entry.unwrap().file_name().into_string().unwrap()).collect();
        names.sort();
        names
    }

    /// Builds a `thence` command that runs in this folder. `arguments` are split at spaces.
    pub fn command(&self, arguments: &str) -> Command {
        let mut command = Command::new(THENCE);
        command.args(arguments.split_whitespace()).current_dir(self.0.path());
        command.env("TMPDIR", self.0.path()).env_remove("RUST_BACKTRACE");
        command
    }

    /// Standard output and standard error of a command that must succeed.
    #[track_caller]
    pub fn run(&self, arguments: &str) -> (String, String) {
        succeeded(self.command(arguments).output().unwrap())
    }

    /// Joins on `k`, `t` and `known`, and returns the output's lines after the header.
    #[track_caller]
    pub fn join(&self, files_and_flags: &str) -> Vec<String> {
        let (out, _) = self.run(&format!("join {files_and_flags} --by k --at t --known known"));
        out.lines().skip(1).map(str::to_owned).collect()
    }

    /// Checks that a command fails with all of `words`, prints no result and leaves no file.
    #[track_caller]
    pub fn refuses(&self, arguments: &str, words: &[&str]) {
        let before = self.names();
        let Output { status, stdout, stderr } = self.command(arguments).output().unwrap();
        let stderr = String::from_utf8(stderr).unwrap();
        assert!(matches!(status.code(), Some(1 | 2)), "{status}: {stderr}");
        assert!(stderr.starts_with("error: ") && !stderr.contains("fault in thence"), "{stderr}");
        for word in words {
            assert!(stderr.contains(word), "{word:?} is not in: {stderr}");
        }
        assert_eq!((stdout, self.names()), (Vec::new(), before));
    }
}

#[track_caller]
pub fn succeeded(output: Output) -> (String, String) {
    let stderr = String::from_utf8(output.stderr).unwrap();
    assert!(output.status.success(), "{stderr}");
    (String::from_utf8(output.stdout).unwrap(), stderr)
}

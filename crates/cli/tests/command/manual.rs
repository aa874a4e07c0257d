//! Runs the `console` examples of the README and the docs, and checks what they print.
//!
//! A line that begins with `$ ` is a command, which goes on while its lines end in a backslash or
//! a quote is open. In what follows it, `[..]` stands for any text within a line.

use std::path::Path;
use std::process::Command;
use std::{env, fs};

use crate::folder::{Folder, THENCE};

fn examples(page: &str) -> Vec<(String, Vec<&str>)> {
    let mut examples: Vec<(String, Vec<&str>)> = Vec::new();
    let blocks = page.split("```console\n").skip(1).filter_map(|rest| rest.split("```").next());
    for line in blocks.flat_map(str::lines) {
        let is_open =
            |command: &str| command.ends_with('\\') || command.matches('"').count() % 2 == 1;
        match (line.strip_prefix("$ "), examples.last_mut()) {
            (Some(command), _) => examples.push((command.to_owned(), Vec::new())),
            (None, Some((command, _))) if is_open(command) => command.extend(["\n", line]),
            (None, last) => last.expect("a block begins with a command").1.push(line),
        }
    }
    examples
}

fn fits(line: &str, pattern: &str) -> bool {
    match pattern.split_once("[..]") {
        Some((start, end)) => line.starts_with(start) && line.ends_with(end),
        None => line == pattern,
    }
}

#[test]
fn examples_print_what_the_manual_says() {
    let root = Path::new(env!("CARGO_MANIFEST_DIR")).join("../..");
    let docs = fs::read_dir(root.join("docs")).unwrap().map(|entry| entry.unwrap().path());
    let pages = docs.filter(|path| path.extension().is_some_and(|extension| extension == "md"));
    let bin = Path::new(THENCE).parent().unwrap().display();
    let mut count = 0;
    for page in pages.chain([root.join("README.md")]) {
        let folder = Folder::new();
        std::os::unix::fs::symlink(root.join("examples"), folder.path("examples")).unwrap();
        for (command, expected) in examples(&fs::read_to_string(&page).unwrap()) {
            let installed = command.replace("cargo run -q --no-default-features --", "thence");
            let script = format!("exec 2>&1; {installed}");
            let output = Command::new("sh")
                .args(["-c", &script])
                .current_dir(folder.path(""))
                .env("PATH", format!("{bin}:{}", env::var("PATH").unwrap()))
                .output();
            let printed = String::from_utf8(output.unwrap().stdout).unwrap();
            let agrees = printed.lines().count() == expected.len()
                && printed.lines().zip(expected).all(|(line, pattern)| fits(line, pattern));
            assert!(agrees, "in {}, `{command}` prints:\n{printed}", page.display());
            count += 1;
        }
    }
    assert!(count >= 5);
}

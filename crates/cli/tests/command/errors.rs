//! Bad input: each error says where it is and how to fix it, and leaves nothing behind.

use crate::folder::Folder;

const JOIN: &str = "join l.csv r.csv --by k --at t --known known -o out.csv";
const LEFT: &str = "k,t\na,2024-05-01\n";

#[track_caller]
fn refuses(right: impl AsRef<[u8]>, flags: &str, words: &[&str]) {
    Folder::with(LEFT, right).refuses(&format!("{JOIN} {flags}"), words);
}

#[test]
fn bad_times() {
    let location = "r.csv, line 3, column \"known\"";
    refuses("k,known\na,2024-01-01\na,soon\n", "", &["\"soon\"", location]);
    refuses("k,known\na,2024-01-01\na,2023-02-29\n", "", &["no such day", location]);
    refuses("k,known\na,03/04/2024\n", "", &["3 April or March 4", "line 2", "--date-order"]);
    refuses("k,known\na,2024-01-01T00:00Z\n", "", &["--timezone"]);
    refuses("k,known\na,2024Q1\n", "", &["--event"]);
    refuses("k,known\na,1704067200\n", "", &["1704067200", "--epoch"]);
}

#[test]
fn bad_columns() {
    refuses("k,knwon\na,1\n", "", &["no column \"known\"", "did you mean \"knwon\"", "r.csv"]);
    refuses("k,known,known\na,1,2\n", "", &["several columns"]);
    refuses("k,known\n1,2024-01-01\n", "", &["cannot be compared", "--text"]);
    refuses("k,known\na,2024-01-01\n", "--select t,nope", &["\"nope\""]);
}

#[test]
fn bad_files() {
    refuses("", "", &["empty", "r.csv"]);
    refuses("k,known\na,2024-01-01\na,2024-01-02,3\n", "", &["line 3", "has 3"]);
    refuses("k,known,v\na,2024-01-01,1\na,2024-01-02\n", "", &["line 3", "--pad-rows"]);
    refuses("k,known\na,2024-01-01\n\"a,2024-01-02\nb,2024-01-03\n", "", &["quote", "line 3"]);
    refuses(b"\x1f\x8b\x08\0\0\0\0\0\0\x03\x01", "", &["cut short", "r.csv"]);
    refuses(b"PAR1\x15\0 and no more", "", &["Parquet", "r.csv"]);
    Folder::new().refuses(JOIN, &["no such file", "l.csv"]);
}

#[test]
fn options_that_disagree() {
    let right = "k,known\na,2024-01-01\n";
    refuses(right, "--direction forward --delay 1d", &["--delay"]);
    refuses(right, "--direction nearest --event known", &["--event"]);
    refuses(right, "--within 5", &["5d"]);
    refuses(right, "--within -1d", &["negative"]);
    refuses(right, "--timezone Mars/Olympus", &["America/New_York"]);
    Folder::with(LEFT, right).refuses(&JOIN.replace("out.csv", "r.csv"), &["replace"]);
}

#[test]
fn limits() {
    refuses(format!("k,known{}\n", ",c".repeat(20_000)), "", &["20000 columns"]);
    refuses(format!("k,known\na,{}\n", "9".repeat(33 << 20)), "", &["32 MB", "line 2"]);
    let deep = format!(r#"{{"k":"a","known":1,"v":{}1{}}}"#, "[".repeat(33), "]".repeat(33));
    refuses(deep, "--input-format right=jsonl", &["32 levels", "line 1"]);
}

#[test]
fn a_late_error_keeps_the_old_output() {
    let rows = "a,2024-05-01\n".repeat(200_000);
    let folder = Folder::with(format!("k,t\n{rows}a,never\n"), "k,known\na,2024-01-01\n");
    folder.write("out.csv", "old").refuses(JOIN, &["line 200002"]);
    assert_eq!(folder.read("out.csv"), "old");
}

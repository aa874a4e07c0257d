//! Every format in and out, and tables of several files.

use std::fs::{self, File};
use std::io::Write;

use rust_xlsxwriter::{ExcelDateTime, Format, Workbook};

use crate::folder::{Folder, succeeded};

const LEFT: &str = "k,t\na,2024-02-01\nb,2024-02-01\n";
const RIGHT: &str = "k,known,v\na,2024-01-01,1.5\na,2024-03-01,2.5\n";
const JOINED: [&str; 2] = ["a,2024-02-01,2024-01-01,1.5", "b,2024-02-01,,"];

#[test]
fn each_output_reads_back() {
    let folder = Folder::with(LEFT, RIGHT);
    for name in ["o.tsv", "o.parquet", "o.jsonl", "o.arrow", "o.csv.gz", "o.jsonl.zst"] {
        folder.join(&format!("l.csv r.csv -o {name}"));
        assert_eq!(folder.join(&format!("{name} r.csv --select k,t,known,v")), JOINED, "{name}");
        // The first bytes say what a file is, whatever its name.
        fs::rename(folder.path(name), folder.path("data")).unwrap();
        assert_eq!(folder.join("data r.csv --select k,t,known,v"), JOINED, "{name}");
    }
}

#[test]
fn compressed_text_and_standard_input() {
    let folder = Folder::with(LEFT, RIGHT);
    let mut gzip = flate2::write::GzEncoder::new(Vec::new(), flate2::Compression::fast());
    gzip.write_all(RIGHT.as_bytes()).unwrap();
    folder.write("r.csv.gz", gzip.finish().unwrap());
    folder.write("l.csv.zst", zstd::encode_all(LEFT.as_bytes(), 1).unwrap());
    assert_eq!(folder.join("l.csv.zst r.csv.gz"), JOINED);

    let mut command = folder.command("join l.csv - --by k --at t --known known");
    command.stdin(File::open(folder.path("r.csv.gz")).unwrap());
    assert!(succeeded(command.output().unwrap()).0.lines().skip(1).eq(JOINED));
}

#[test]
fn folders_globs_and_partitions() {
    let folder = Folder::with(LEFT, "");
    folder.write("r/k=a/1.csv", "known,v\n2024-01-01,0.5\n").write("r/_SUCCESS", "");
    folder.write("r/k=a/2.csv", "V,known\n1.5,2024-01-01\n");
    folder.write("r/k=c/1.jsonl", r#"{"known":"2024-01-01","v":9}"#);
    assert_eq!(folder.join("l.csv r"), JOINED);
    assert_eq!(folder.join("l.csv r/*/*.csv"), JOINED);
    folder.write("r/k=d/1.csv", "when,v\n2024-01-01,1\n");
    folder.refuses("join l.csv r --by k --at t --known known", &["k=d", "\"known\""]);
}

#[test]
fn json_keeps_late_keys_and_nested_values() {
    let folder = Folder::with(LEFT, "");
    let lines = r#"{"k":"b","known":"2024-01-01","v":NaN}
{"k":"a","known":"2024-01-01","v":9007199254740993,"tags":[{"n":1}],"code":"12"}"#;
    let (out, _) = folder
        .write("r.jsonl", lines)
        .run("join l.csv r.jsonl --by k --at t --known known --format jsonl --select v,tags,code");
    let expected = r#"{"v":9007199254740993,"tags":[{"n":1}],"code":"12"}
{"v":null,"tags":null,"code":null}
"#;
    assert_eq!(out, expected);
}

#[test]
fn a_workbook_with_notes_and_a_title() {
    let mut workbook = Workbook::new();
    workbook.add_worksheet().set_name("Notes").unwrap().write(0, 0, "Read me").unwrap();
    let sheet = workbook.add_worksheet();
    sheet.write(0, 1, "Filings").unwrap().write_row(2, 1, ["k", "known", "v"]).unwrap();
    let day = Format::new().set_num_format("dd/mm/yyyy");
    for (row, month, value) in [(3, 1, 1.5), (5, 3, 2.5)] {
        let known = ExcelDateTime::from_ymd(2024, month, 1).unwrap();
        sheet.write(row, 1, "a").unwrap().write_with_format(row, 2, &known, &day).unwrap();
        sheet.write(row, 3, value).unwrap();
    }
    let folder = Folder::with(LEFT, "");
    folder.write("r.xlsx", workbook.save_to_buffer().unwrap());
    assert_eq!(folder.join("l.csv r.xlsx"), JOINED);
    folder.refuses("join l.csv r.xlsx --at t --known known --sheet Data", &["\"Notes\""]);
}

#[test]
fn sides_with_no_rows() {
    let folder = Folder::with(LEFT, "k,known,v\n");
    assert_eq!(folder.join("l.csv r.csv"), ["a,2024-02-01,,", "b,2024-02-01,,"]);
    folder.join("l.csv r.csv --inner -o none.parquet");
    let (out, _) = folder.run("join none.parquet r.csv --by k --at t --known known --select k,v");
    assert_eq!(out, "k,v\n");
}

#[test]
fn a_preview_cannot_steer_the_terminal() {
    let folder = Folder::with(LEFT, "k,known,v\na,2024-01-01,\x1b[2J\n");
    let lines = folder.join("l.csv r.csv --format table --select k,v");
    assert_eq!(lines[1..], ["a  \\u{1b}[2J", "b"]);
}

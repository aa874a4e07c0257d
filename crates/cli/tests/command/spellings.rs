//! One table, saved as Windows, spreadsheets and other locales save it.

use crate::folder::Folder;

const LEFT: &str = "k,t\nZürich,2024-02-14\nZürich,2024-03-02\n";
const RIGHT: &str = "k,known,v\nZürich,2024-01-31,1234.5\nZürich,2024-03-01,-2.25\n";

fn utf16(text: &str, bytes: fn(u16) -> [u8; 2]) -> Vec<u8> {
    text.encode_utf16().flat_map(bytes).collect()
}

#[track_caller]
fn reads_the_same(right: impl AsRef<[u8]>) {
    let folder = Folder::with(LEFT, right);
    let (out, _) = folder.run("join l.csv r.csv --by k --at t --known known --format jsonl");
    let expected = r#"{"k":"Zürich","t":"2024-02-14","known":"2024-01-31","v":1234.5}
{"k":"Zürich","t":"2024-03-02","known":"2024-03-01","v":-2.25}
"#;
    assert_eq!(out.to_lowercase(), expected.to_lowercase());
}

#[test]
fn encodings() {
    reads_the_same(format!("\u{feff}{RIGHT}"));
    reads_the_same(utf16(&format!("\u{feff}{RIGHT}"), u16::to_le_bytes));
    reads_the_same(utf16(RIGHT, u16::to_be_bytes));
    reads_the_same(RIGHT.chars().map(|c| c as u8).collect::<Vec<_>>());
    reads_the_same(RIGHT.replace('ü', "u\u{308}"));
}

#[test]
fn layouts() {
    for end in ["\r\n", "\r", "\n\n", "\n,,\n", ",,\n"] {
        reads_the_same(RIGHT.replace('\n', end));
    }
    for separator in ["\t", ";", "|", ", "] {
        reads_the_same(RIGHT.replace(',', separator));
    }
    reads_the_same(RIGHT.trim_end());
    reads_the_same(format!("Filings, as of March\n\n{RIGHT}"));
    reads_the_same(format!("sep=;\n{}", RIGHT.replace(',', ";")));
    reads_the_same(RIGHT.replace("k,known,v", " K ,\"Known\",v"));
}

#[test]
fn dates_and_numbers() {
    for (first, second) in [
        ("20240131", "20240301"),
        ("31.01.2024", "01.03.2024"),
        ("1/31/2024", "3/1/2024"),
        ("31/01/2024", "01/03/2024"),
        ("31-Jan-2024", "1-Mar-2024"),
        ("\"January 31, 2024\"", "\"March 1, 2024\""),
        ("2024/1/31", "2024/3/1"),
    ] {
        reads_the_same(RIGHT.replace("2024-01-31", first).replace("2024-03-01", second));
    }
    reads_the_same("k;known;v\nZürich;31.01.2024;1.234,5\nZürich;01.03.2024;-2,25\n");
    reads_the_same(RIGHT.replace("1234.5", "\"1,234.50\"").replace("-2.25", "(2.25)"));
}

#[test]
fn cells_pass_through_as_typed() {
    let left = "k,t,note\na,2,\"two\nlines, \"\"quoted\"\"\"\n";
    let folder = Folder::with(left, "k,known,v,code\na,1,1.50,007\n");
    let joined = folder.join("l.csv r.csv").join("\n");
    assert_eq!(joined, "a,2,\"two\nlines, \"\"quoted\"\"\",1,1.50,007");
}

#[test]
fn a_late_change_of_type_widens_the_column() {
    let rows: String = (0..30_000).map(|t| format!("1,{t},{t},\n")).collect();
    let right = format!("k,known,v,w\n{rows}x,30000.5,0.5,late\n");
    let folder = Folder::with("k,t\n1,30001\nx,30001\n", right);
    let (out, _) = folder.run("join l.csv r.csv --by k --at t --known known --format jsonl");
    let expected = r#"{"k":"1","t":30001,"known":29999.0,"v":29999.0,"w":null}
{"k":"x","t":30001,"known":30000.5,"v":0.5,"w":"late"}
"#;
    assert_eq!(out, expected);
}

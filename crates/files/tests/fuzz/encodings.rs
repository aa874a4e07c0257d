//! Reads text in many encodings, none of them named, wherever it is cut into parts.

use std::io::Write;

use arrow::array::AsArray;
use encoding_rs::{
    EUC_KR, Encoding, GBK, SHIFT_JIS, UTF_8, WINDOWS_1250, WINDOWS_1251, WINDOWS_1252,
};
use flate2::write::GzEncoder;
use thence_error::{Message, Position, Result};
use thence_files::input::{Growing, Located, Part, PartSize, ReadOptions, Table, Tally};

use crate::delimited::pool;

fn samples() -> [(&'static Encoding, Vec<&'static str>); 7] {
    [
        (SHIFT_JIS, "トヨタ自動車 ソニー 東京 ポイント 山田太郎"),
        (WINDOWS_1251, "Газпром Сбербанк Москва Иванов"),
        (GBK, "贵州茅台 中国银行 北京 张三"),
        (EUC_KR, "삼성전자 현대자동차 서울 김철수"),
        (WINDOWS_1250, "Łódź Kraków Gdańsk Wrocław Świnoujście"),
        (WINDOWS_1252, "Nestlé Müller £12.50 España Hermès Ørsted"),
        (UTF_8, "Nestlé Москва 東京"),
    ]
    .map(|(encoding, names)| (encoding, names.split(' ').collect()))
}

fn csv(names: &[&str]) -> String {
    let rows = names.iter().map(|name| format!("{name},2024-01-31,12.5\n"));
    format!("name,day,price\n{}", String::from_iter(rows))
}

fn jsonl(names: &[&str]) -> String {
    names.iter().map(|name| format!("{{\"name\":\"{name}\",\"price\":12.5}}\n")).collect()
}

fn first_column(part: &Part<'_>) -> Vec<String> {
    let arrays = part.arrays(&[0]).unwrap();
    arrays[0].as_string::<i32>().iter().flatten().map(str::to_owned).collect()
}

/// Returns a file's first column, and the notices about the file.
fn read(bytes: &[u8], text_bytes: usize) -> Result<(Vec<String>, Vec<Message>)> {
    let mut file = tempfile::NamedTempFile::new().unwrap();
    file.write_all(bytes).unwrap();
    let table = Table::open(file.path(), &ReadOptions::default(), &pool())?;
    let mut names = Vec::new();
    let mut tally = Tally::default();
    for slice in table.scan(&[0], PartSize { bytes: 1 << 20, text_bytes, rows: 1 << 20 }) {
        let part = slice?.load()?;
        names.extend(first_column(&part));
        tally += part.tally();
    }
    Ok((names, table.notices().iter().cloned().chain(tally.notices("file")).collect()))
}

fn gzip(bytes: &[u8]) -> Vec<u8> {
    let mut encoder = GzEncoder::new(Vec::new(), flate2::Compression::fast());
    encoder.write_all(bytes).unwrap();
    encoder.finish().unwrap()
}

#[test]
fn an_encoding_is_guessed_and_named_however_late_it_shows() {
    for (encoding, names) in samples() {
        for ascii_rows in [0, 4_000] {
            let names = [vec!["plain"; ascii_rows], names.clone()].concat();
            for text in [csv(&names), jsonl(&names)] {
                let bytes = encoding.encode(&text).0;
                for (bytes, text_bytes) in [(&*bytes, 1 << 20), (&bytes, 33), (&gzip(&bytes), 999)]
                {
                    let (found, notices) = read(bytes, text_bytes).unwrap();
                    assert_eq!(found[ascii_rows..], names[ascii_rows..], "{}", encoding.name());
                    assert_eq!(notices.len(), usize::from(encoding != UTF_8), "{notices:?}");
                    let name = encoding.name().to_lowercase();
                    assert!(notices.iter().all(|notice| notice.to_lowercase().contains(&name)));
                }
            }
        }
    }
}

#[test]
fn a_little_western_text_is_windows_1252() {
    for name in ["é", "café", "£5", "€5", "naïve", "µg/L", "25°C", "Tromsø", "così", "«oui»", "¥9"]
    {
        for names in [vec![name], vec![name; 300], vec![name, "£1", "Zürich", "£2"]] {
            let text = csv(&names);
            assert_eq!(read(&WINDOWS_1252.encode(&text).0, 1 << 20).unwrap().0, names);
        }
    }
    assert_eq!(read(b"name\ncaf\xe9", 1 << 20).unwrap().0, ["café"]);
}

#[test]
fn utf8_lines_among_windows_1252_are_not_garbled() {
    let western = |name| WINDOWS_1252.encode(name).0.into_owned();
    for filler in [0, 30_000] {
        let bytes = [
            format!("name,n\n{}", "a,1\n".repeat(filler)).into_bytes(),
            western("Café,1\nMüller,1\nGenève,1\nNESCAFÉ®,1\n"),
            "Zürich,1\n".as_bytes().to_vec(),
        ];
        for text_bytes in [1 << 10, 1 << 20] {
            let (names, _) = read(&bytes.concat(), text_bytes).unwrap();
            assert_eq!(names[filler..], ["Café", "Müller", "Genève", "NESCAFÉ®", "Zürich"]);
        }
    }
}

#[test]
fn a_stray_byte_in_utf8_is_refused_at_its_line() {
    for ascii_rows in [0, 4_000] {
        for good_rows in [0, 1, 3] {
            let before = csv(&[vec!["plain"; ascii_rows], vec!["Zürich"; good_rows]].concat());
            let after = "Genève,2024-01-31,1\n".repeat(3 - good_rows);
            let bytes = [before.as_bytes(), b"caf\xe9,2024-01-31,1\n", after.as_bytes()].concat();
            for text_bytes in [33, 1 << 20] {
                let line = Position::Line((2 + ascii_rows + good_rows) as u64);
                assert_eq!(read(&bytes, text_bytes).unwrap_err().place.position, Some(line));
            }
        }
    }
}

/// Reads the first column of a file that has `head` when it is opened, and then gains `rest`.
fn read_growing(head: &[u8], rest: &[u8]) -> Result<(String, Vec<String>)> {
    let located = Located::alone("growing.csv");
    let growing =
        Growing::open(&located, head.to_vec(), &ReadOptions::default(), &pool())?.unwrap();
    let (offset, line) = growing.start;
    let part = growing.part([&head[offset..], rest].concat(), line)?;
    Ok((growing.table.columns()[0].name().to_owned(), first_column(&part)))
}

#[test]
fn a_growing_file_keeps_the_encoding_of_its_start() {
    for (encoding, names) in samples() {
        let head = csv(&names).replacen("name", names[0], 1);
        let rest = format!("{},2024-02-01,1\n", names[1]);
        let (header, found) =
            read_growing(&encoding.encode(&head).0, &encoding.encode(&rest).0).unwrap();
        assert_eq!(header, names[0]);
        assert_eq!(found, [&names[..], &[names[1]]].concat());
    }
}

#[test]
fn a_growing_file_that_began_as_ascii_is_never_garbled() {
    let head = b"name,n\nplain,1\n";
    let (_, found) = read_growing(head, b"caf\xe9,2\nZ\xc3\xbcrich,3\n").unwrap();
    assert_eq!(found, ["plain", "café", "Zürich"]);
    let error = read_growing(head, &WINDOWS_1251.encode("Сбербанк,2\n").0).unwrap_err();
    assert_eq!(error.place.position, Some(Position::Line(3)));
}

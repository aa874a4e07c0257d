//! Fuzzes the CSV sniffer and parser with random tables in random dialects, whole and damaged.

use std::path::Path;

use arrow::array::AsArray;
use fastrand::Rng;
use thence_error::{ErrorKind, Result, guard};
use thence_files::input::{PartSize, ReadOptions, Table};
use thence_runtime::{Pool, Resources};

use crate::{damage, generators, pick};

/// The header, then the rows.
type Cells = Vec<Vec<String>>;

fn table(rng: &mut Rng) -> Cells {
    let pieces = ["a", "Noël", "1", "2.5", "2024-01-31", ",", ";", "\t", "|", "\"", "\n", " ", "€"];
    let width = rng.usize(2..6);
    let max_pieces = pick(rng, &[2, 4, 40]);
    let mut cells = vec![(0..width).map(|column| format!("name {column}")).collect()];
    for row in 0..rng.usize(0..30) {
        let mut cell = || (0..rng.usize(..max_pieces)).map(|_| pick(rng, &pieces)).collect();
        cells.push([row.to_string()].into_iter().chain((1..width).map(|_| cell())).collect());
    }
    cells
}

fn save(cells: &Cells, rng: &mut Rng) -> Vec<u8> {
    let separator = pick(rng, &[",", ";", "\t", "|"]);
    let end = pick(rng, &["\n", "\r\n", "\r", "\n\n"]);
    let quotes_all = rng.bool();
    let mut text = pick(rng, &["", "", "Quarterly report\n\n"]).replace('\n', end);
    for row in cells {
        let quoted = row.iter().map(|cell| {
            match quotes_all || cell.contains(separator) || cell.contains(['"', '\n']) {
                true => format!("\"{}\"", cell.replace('"', "\"\"")),
                false => cell.clone(),
            }
        });
        text.extend([&quoted.collect::<Vec<_>>().join(separator), end]);
    }
    match rng.u8(..5) {
        0 => format!("\u{feff}{text}").into_bytes(),
        1 => format!("\u{feff}{text}").encode_utf16().flat_map(u16::to_le_bytes).collect(),
        2 => text.chars().map(|c| if c == '€' { 0x80 } else { c as u8 }).collect(),
        _ => text.into_bytes(),
    }
}

fn read(path: &Path, expected: &[&str], text_bytes: usize, pool: &Pool) -> Result<Cells> {
    let expected = expected.iter().map(|&name| name.to_owned()).collect();
    let table = Table::open(path, &ReadOptions { expected, ..ReadOptions::default() }, pool)?;
    let mut cells = vec![table.columns().iter().map(|c| c.name().to_owned()).collect()];
    let columns: Vec<usize> = (0..table.columns().len()).collect();
    for slice in table.scan(&columns, PartSize { bytes: 1 << 20, text_bytes, rows: 1 << 20 }) {
        let part = slice?.load()?;
        let arrays = part.arrays(&columns)?;
        let row = |row| arrays.iter().map(|a| a.as_string::<i32>().value(row).into()).collect();
        cells.extend((0..part.rows()).map(row));
    }
    Ok(cells)
}

pub fn pool() -> Pool {
    Pool::new(Resources::new(Some(1 << 30), Some(1), None)).unwrap()
}

#[test]
fn any_dialect_gives_the_same_cells() {
    let folder = tempfile::tempdir().unwrap();
    let pool = pool();
    let path = folder.path().join("table.csv");
    for mut rng in generators(1_000) {
        let cells = table(&mut rng);
        let bytes = save(&cells, &mut rng);
        std::fs::write(&path, &bytes).unwrap();
        let expected = pick(&mut rng, &[&[][..], &["name 0"]]);
        let found = read(&path, expected, pick(&mut rng, &[1, 50, 1 << 20]), &pool);
        let found = found.map_err(|error| error.to_string());
        assert_eq!(found, Ok(cells), "{:?}", String::from_utf8_lossy(&bytes));
    }
}

#[test]
fn a_damaged_file_reads_the_same_however_it_is_cut_or_is_refused() {
    let folder = tempfile::tempdir().unwrap();
    let pool = pool();
    let path = folder.path().join("table.csv");
    let pieces: [&[u8]; 11] =
        [b"\"", b"\"\"", b",", b";", b"\n", b"\r", b"\0", b"\xff", b"\xc3", b" ", b"sep=;\n"];
    for mut rng in generators(1_500) {
        let mut bytes = save(&table(&mut rng), &mut rng);
        damage(&mut bytes, &pieces, &mut rng);
        std::fs::write(&path, &bytes).unwrap();
        let text = String::from_utf8_lossy(&bytes);
        let [whole, cut] = [1 << 20, rng.usize(1..100)].map(|size| {
            let found = guard(|| read(&path, &[], size, &pool));
            found.map_err(|e| assert_eq!(e.kind, ErrorKind::Malformed, "{e} in {text:?}"))
        });
        assert_eq!(whole, cut, "{text:?}");
    }
}

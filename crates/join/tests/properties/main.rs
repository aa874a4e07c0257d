//! Seeded random joins against a brute-force model. `THENCE_CASES=20000` runs more of them.

mod case;
mod model;

use std::collections::HashSet;
use std::fs;
use std::fs::File;
use std::path::Path;

use arrow::util::display::array_value_to_string;
use fastrand::Rng;
use parquet::arrow::arrow_reader::ParquetRecordBatchReader;
use thence_files::output::{Target, WriteOptions};
use thence_join::{Input, JoinOptions, KeyNames, Report, Strategy, join};
use thence_kernels::Direction;
use thence_runtime::{Progress, Resources};
use thence_simulation::seeds;

use crate::case::{Case, KeyShape, note, pick};
use crate::model::Row;

const STRATEGIES: [Strategy; 4] =
    [Strategy::Lookup, Strategy::Merge, Strategy::ReverseLookup, Strategy::Partition];

/// Joins the rows that `keep` allows, with random threads and memory, and random formats.
/// Each line of the result is a left row's number, and its match's number and note.
fn run(
    case: &Case,
    keep: [&dyn Fn(&Row) -> bool; 2],
    (strategy, inner): (Strategy, bool),
    rng: &mut Rng,
) -> (Vec<String>, Report) {
    let folder = tempfile::tempdir().unwrap();
    let [left, right] = [0, 1].map(|side| case.write(side, keep[side], folder.path(), rng));
    let out = folder.path().join(pick(rng, &["out.csv", "out.parquet"]));
    let keys: &[&str] = match case.keys {
        KeyShape::None => &[],
        KeyShape::Pair => &["a", "b"],
        _ => &["a"],
    };
    let (memory, part_bytes) =
        pick(rng, &[(1 << 30, 1 << 20), (1 << 30, 2_000), (20_000, 1_500), (0, 700)]);
    let workers = rng.usize(1..5);
    let temp_dir = folder.path().to_owned();
    let mut options = JoinOptions {
        left: Input { path: left, ..Input::default() },
        right: Input { path: right, ..Input::default() },
        by: keys.iter().map(|&key| KeyNames { left: key.into(), right: key.into() }).collect(),
        at: "known".into(),
        known: "known".into(),
        event: case.rule.has_event.then(|| "event".into()),
        direction: case.rule.direction,
        strict: case.rule.strict,
        delay: case.span(case.rule.delay),
        within: case.span(case.rule.within),
        max_age: case.span(case.rule.max_age),
        timezone: None,
        inner,
        select: pick(rng, &["", "id,id_right,note_right", "note_right,id,known_right,id_right"])
            .split_terminator(',')
            .map(str::to_owned)
            .collect(),
        output: WriteOptions::new(Target::File(out.clone()), None, None).unwrap(),
        resources: Resources { memory, workers, part_bytes, temp_dir, ..Resources::default() },
        holds_left: false,
        strategy: Some(strategy),
    };
    if case.may_be_days(keep) {
        let refusal = join(&options, &Progress::default()).expect_err("they may be days");
        assert!(refusal.message.contains("is a midnight"), "{refusal:?}");
        options.delay = "0s".parse().ok();
    }
    let report = join(&options, &Progress::default());
    let report = report.unwrap_or_else(|error| panic!("{error:?} from {options:?}"));
    assert_eq!(fs::read_dir(folder.path()).unwrap().count(), 3, "a temporary file is left");
    (read(&out), report)
}

fn read(out: &Path) -> Vec<String> {
    const COLUMNS: [&str; 3] = ["id", "id_right", "note_right"];
    if out.ends_with("out.csv") {
        let text = fs::read_to_string(out).unwrap();
        let mut rows = text.lines().map(|line| line.split(',').collect::<Vec<_>>());
        let header = rows.next().unwrap();
        let indices = COLUMNS.map(|name| header.iter().position(|&cell| cell == name).unwrap());
        return rows.map(|row| indices.map(|index| row[index]).join(",")).collect();
    }
    let batches = ParquetRecordBatchReader::try_new(File::open(out).unwrap(), 100).unwrap();
    let lines = |batch: arrow::array::RecordBatch| {
        (0..batch.num_rows()).map(move |row| {
            COLUMNS.map(|name| array_value_to_string(&batch[name], row).unwrap()).join(",")
        })
    };
    batches.map(Result::unwrap).flat_map(lines).collect()
}

#[test]
fn every_strategy_agrees_with_the_model() {
    let mut used = HashSet::new();
    let mut spills = 0;
    for seed in seeds(200) {
        let rng = &mut Rng::with_seed(seed);
        let case = Case::random(rng);
        let inner = rng.u8(..4) == 0;
        let chosen: Vec<_> = case.left.iter().map(|&l| case.rule.choose(l, &case.right)).collect();
        let line = |(id, choice): (usize, &Option<(usize, bool)>)| match *choice {
            Some((row, _)) => Some(format!("{id},{row},{}", note(row as i64).unwrap_or_default())),
            None => (!inner).then(|| format!("{id},,")),
        };
        let expected: Vec<String> = chosen.iter().enumerate().filter_map(line).collect();
        let tied = chosen.iter().flatten().filter(|(_, tied)| *tied).count() as u64;

        let counts = STRATEGIES.map(|strategy| {
            let (lines, report) = run(&case, [&|_| true; 2], (strategy, inner), rng);
            assert_eq!(lines, expected, "seed {seed}, {strategy:?}, {:?}", case.rule);
            assert_eq!(report.counts.matched, chosen.iter().flatten().count() as u64);
            assert_eq!(report.counts.tied, tied, "seed {seed}, {strategy:?}");
            used.insert(format!("{:?}", report.strategy));
            spills += u64::from(report.spilled > 0);
            report.counts
        });
        assert!(counts.iter().all(|other| *other == counts[0]), "seed {seed}: {counts:?}");
    }
    assert_eq!(used.len(), STRATEGIES.len());
    assert!(spills > 20);
}

#[test]
fn cutting_the_inputs_changes_no_earlier_row() {
    let mut compared = 0;
    for seed in seeds(150) {
        let rng = &mut Rng::with_seed(seed + (1 << 32));
        let case = Case::random(rng);
        let cut = pick(rng, &case.left).known;
        if case.rule.direction != Direction::Backward || cut.is_none() {
            continue;
        }
        let is_known = |row: &Row| row.known <= cut;
        let is_usable = |row: &Row| row.known.map(|known| case.rule.usable(known)) <= cut;
        let (whole, _) = run(&case, [&|_| true; 2], (pick(rng, &STRATEGIES), false), rng);
        let (early, _) = run(&case, [&is_known, &is_usable], (pick(rng, &STRATEGIES), false), rng);
        let expected = whole.into_iter().zip(&case.left).filter(|(_, row)| is_known(row));
        assert_eq!(early, expected.map(|(line, _)| line).collect::<Vec<_>>(), "seed {seed}");
        compared += early.len();
    }
    assert!(compared > 1_000);
}

#[test]
fn a_few_left_rows_spill_nothing_of_a_large_right_side() {
    let report = join_shuffled([300, 60_000], 100, 1 << 20, None);
    assert_eq!((report.strategy, report.spilled), (Strategy::ReverseLookup, 0));
}

#[test]
fn a_left_side_too_large_for_the_cache_meets_the_right_in_rounds() {
    let report =
        join_shuffled([270_000, 900_000], 60_000, 128 << 20, Some(Strategy::ReverseLookup));
    assert_eq!(report.strategy, Strategy::ReverseLookup);
}

/// Joins this many left and right rows, in no order, and checks each match.
fn join_shuffled(rows: [usize; 2], keys: u32, memory: usize, strategy: Option<Strategy>) -> Report {
    let folder = tempfile::tempdir().unwrap();
    let rng = &mut Rng::with_seed(1);
    // Some left keys are on no right row, and some right rows have the same times.
    let left: Vec<[u32; 2]> =
        (0..rows[0]).map(|_| [rng.u32(..keys + keys / 5), rng.u32(..900)]).collect();
    let right: Vec<[u32; 3]> =
        (0..rows[1]).map(|_| [rng.u32(..keys), rng.u32(..900), rng.u32(..900)]).collect();
    let write = |name: &str, header: &str, lines: Vec<String>| {
        let path = folder.path().join(name);
        fs::write(&path, format!("{header}\n{}", lines.concat())).unwrap();
        Input { path, ..Input::default() }
    };
    let right_lines =
        right.iter().enumerate().map(|(id, [k, known, e])| format!("{k},{known},{e},{id}\n"));
    let out = folder.path().join("out.csv");
    let options = JoinOptions {
        left: write("l.csv", "k,at", left.iter().map(|[k, at]| format!("{k},{at}\n")).collect()),
        right: write("r.csv", "k,known,event,id", right_lines.collect()),
        by: vec![KeyNames { left: "k".into(), right: "k".into() }],
        at: "at".into(),
        known: "known".into(),
        event: Some("event".into()),
        direction: Direction::Backward,
        strict: false,
        delay: None,
        within: None,
        max_age: None,
        timezone: None,
        inner: false,
        select: vec!["k".into(), "id".into()],
        holds_left: false,
        output: WriteOptions::new(Target::File(out.clone()), None, None).unwrap(),
        resources: Resources::new(Some(memory), Some(3), Some(folder.path().to_owned())),
        strategy,
    };
    let report = join(&options, &Progress::default()).unwrap();

    let mut by_key = vec![Vec::new(); 2 * keys as usize];
    for (id, &[key, known, event]) in right.iter().enumerate() {
        by_key[key as usize].push((event, known, id));
    }
    let line = |&[key, at]: &[u32; 2]| {
        let best = by_key[key as usize].iter().filter(|&&(_, known, _)| known <= at).max();
        format!("{key},{}", best.map_or(String::new(), |(_, _, id)| id.to_string()))
    };
    assert!(fs::read_to_string(out).unwrap().lines().skip(1).eq(left.iter().map(line)));
    report
}

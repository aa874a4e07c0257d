//! A stream gives the rows of a batch, however its input is cut, timed and interrupted.

mod harness;
mod queries;
mod rotation;

use std::collections::BTreeSet;

use fastrand::Rng;

use crate::harness::{Case, Feeding, cases, close, sorted, withdrawn};
use crate::queries::{QUERIES, Row, declared, rows, text};

#[test]
fn streams_agree_with_batches_and_with_each_other() {
    for (seed, query) in cases(QUERIES.len()).zip(QUERIES.iter().cycle()) {
        let mut rng = Rng::with_seed(seed);
        let disorder =
            if query.contains("/* ordered */") { 0 } else { rng.choice([0, 3, 12]).unwrap() };
        let tables = [rows(&mut rng, disorder), rows(&mut rng, disorder)];
        let case = Case::new(
            &format!("{}{query}", declared(disorder)),
            tables.each_ref().map(|own| text(own)),
        );
        let about = format!("seed {seed}: {query}");
        let whole = case.stream(Feeding::Whole, &mut rng);
        assert!(
            close(&sorted(&withdrawn(&whole)), &sorted(&case.batch())),
            "{about}\n{whole}\n{}",
            case.batch()
        );
        // A first column that is called t is the time that rows come out by.
        let times =
            whole.lines().skip(1).filter_map(|line| line.split(',').next()?.parse::<i64>().ok());
        assert!(!whole.starts_with("t,") || times.is_sorted(), "{about}\n{whole}");
        for feeding in [Feeding::Pieces, Feeding::Pipes, Feeding::Crashes] {
            assert_eq!(case.stream(feeding, &mut rng), whole, "{feeding:?}, {about}");
        }
    }
}

/// The rows whose time, taken to `end`, is not past the watermark before them.
fn late(rows: &[Row], lag: i64, end: impl Fn(i64) -> i64) -> Vec<usize> {
    let is_late = |&place: &usize| {
        let greatest = rows[..place].iter().filter_map(|own| own.time).max();
        rows[place].time.zip(greatest).is_some_and(|(time, greatest)| end(time) <= greatest - lag)
    };
    (0..rows.len()).filter(is_late).collect()
}

#[test]
fn late_rows_are_exactly_those_that_are_left_out() {
    let window = "SELECT window_end, k, list(id), sum(v) FROM tumble(TABLE(a), DESCRIPTOR(t), 10) GROUP BY ALL";
    let join = "SELECT a.id, b.id FROM a ASOF LEFT JOIN b ON a.k = b.k";
    for seed in cases(20) {
        let mut rng = Rng::with_seed(seed);
        let tables = [rows(&mut rng, 14), rows(&mut rng, 14)];
        let lag = rng.i64(0..9);
        let is_join = seed % 2 == 0;
        let late = match is_join {
            true => tables.each_ref().map(|own| late(own, lag, |time| time + 1)),
            false => [late(&tables[0], lag, |time| time.div_euclid(10) * 10 + 10), Vec::new()],
        };
        let kept = |side: usize| {
            let rows =
                tables[side].iter().enumerate().filter(|(place, _)| !late[side].contains(place));
            text(&rows.map(|(_, row)| row.clone()).collect::<Vec<_>>())
        };
        let script = format!("{}{}", declared(lag), if is_join { join } else { window });
        let expected = sorted(&Case::new(&script, [kept(0), kept(1)]).batch());
        let case =
            Case { drops_late: true, ..Case::new(&script, tables.each_ref().map(|own| text(own))) };
        let ids: BTreeSet<String> = (0..2)
            .flat_map(|side| late[side].iter().map(move |&place| (side, place)))
            .map(|(side, place)| tables[side][place].id.to_string())
            .collect();
        for feeding in [Feeding::Pieces, Feeding::Pipes, Feeding::Crashes] {
            assert!(
                close(&sorted(&case.stream(feeding, &mut rng)), &expected),
                "seed {seed}, {feeding:?}"
            );
            let kept: Vec<String> = case
                .late()
                .lines()
                .skip(1)
                .map(|line| line.split(',').next().unwrap().to_owned())
                .collect();
            assert_eq!(
                (kept.len(), BTreeSet::from_iter(kept)),
                (ids.len(), ids.clone()),
                "seed {seed}, {feeding:?}"
            );
        }
    }
}

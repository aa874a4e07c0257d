//! Small sources with everything that makes a proof hard: disorder, ties, gaps, nulls and zones.

use std::fmt::Write;

use fastrand::Rng;
use thence_engine::{Planner, Session};
use thence_error::Result;
use thence_files::input::Extent;
use thence_files::output::{Target, WriteOptions};
use thence_kernels::calendar::Date;
use thence_lookahead::{Audit, AuditSubject, Question, Verdict};
use thence_parser::Script;
use thence_runtime::{Progress, Resources};

const SOURCES: &str = "
    CREATE SOURCE prices FROM '@/prices.csv' WITH (key = 'tic', known = 'date');
    CREATE SOURCE filings FROM '@/filings.csv' WITH (key = 'tic', known = 'filed', event = 'period');
    CREATE SOURCE amended FROM '@/filings.csv'
        WITH (key = 'tic', known = 'filed', event = 'period', deleted = 'gone');
    CREATE SOURCE moving FROM '@/filings.csv'
        WITH (key = 'tic', known = 'filed', event = 'period', id = 'period', deleted = 'gone');
    CREATE SOURCE lagged FROM '@/filings.csv' WITH (key = 'tic', known = 'filed', delay = '5d');
    CREATE SOURCE monthly FROM '@/filings.csv' WITH (key = 'tic', known = 'period', delay = '1mo');
    CREATE SOURCE trades FROM '@/trades.csv' WITH (key = 'tic', known = 'ts');
    CREATE SOURCE tokyo FROM '@/trades.csv' WITH (key = 'tic', known = 'ts', timezone = 'Asia/Tokyo');
    CREATE SOURCE york FROM '@/trades.csv' WITH (key = 'tic', known = 'ts', timezone = 'America/New_York');
    CREATE SOURCE news FROM '@/news.csv' WITH (key = 'tic', known = 'at');
    CREATE SOURCE steps FROM '@/steps.csv' WITH (known = 'step');
    CREATE SOURCE slow FROM '@/steps.csv' WITH (known = 'step', delay = 3);
    CREATE SOURCE sectors FROM '@/sectors.csv' WITH (static = true);
    CREATE VIEW means AS SELECT tic, date, avg(close) OVER (PARTITION BY tic ORDER BY date) AS mean FROM prices;
    CREATE MACRO recent(firm, moment) AS TABLE
        SELECT sum(eps) AS total FROM filings FOR SYSTEM_TIME AS OF moment WHERE tic = firm AND period > moment - 30;
    CREATE FUNCTION overall(x) AS avg(x) OVER ();";

pub struct World {
    planner: Planner,
    folder: String,
}

fn day(days: i64) -> String {
    let Date { year, month, day } = Date::from_days(19_737 + days);
    format!("{year}-{month:02}-{day:02}")
}

/// Each file's name, header and rows.
type Files = Vec<(&'static str, &'static str, Vec<String>)>;

fn files(rng: &mut Rng) -> Files {
    let [mut prices, mut filings, mut trades, mut news, mut sectors] = [(); 5].map(|()| Vec::new());
    for (firm, tic) in ["A", "B", "C"].into_iter().enumerate() {
        sectors.push(format!("{tic},S{}", firm % 2));
        for days in 4 * firm as i64..70 - 9 * firm as i64 {
            for _ in 0..[0, 1, 1, 1, 1, 1, 1, 2][rng.usize(..8)] {
                prices.push(format!(
                    "{tic},{},{},{}",
                    day(days),
                    rng.i64(1..60) + days,
                    rng.u32(1..1_000)
                ));
            }
            let time = format!("{}T{:02}:{:02}:00", day(days), rng.u32(..24), 30 * rng.u32(..2));
            trades
                .extend((0..rng.usize(..3)).map(|_| format!("{tic},{time},{}", rng.u32(1..1_000))));
            news.extend((days % 2 == 0).then(|| {
                format!("{tic},{}T{:02}:10:00Z,{}", day(days), rng.u32(..24), rng.u32(..99))
            }));
        }
        for period in (-10..60).step_by(7) {
            for lag in
                [rng.i64(2..7), rng.i64(7..20), rng.i64(7..30)].into_iter().take(rng.usize(1..4))
            {
                let eps =
                    if rng.u32(..12) == 0 { String::new() } else { rng.i32(-50..200).to_string() };
                filings.push(format!(
                    "{tic},{},{},{eps},{}",
                    day(period),
                    day(period + lag),
                    rng.u32(..6) == 0
                ));
            }
        }
    }
    prices.push("A,,77,77".into());
    filings.push(format!("B,{},,99,false", day(4)));
    let steps = (0..40).map(|step| format!("{step},{}", rng.u32(..100))).collect();
    vec![
        ("prices", "tic,date,close,volume", prices),
        ("filings", "tic,period,filed,eps,gone", filings),
        ("trades", "tic,ts,size", trades),
        ("news", "tic,at,tone", news),
        ("steps", "step,y", steps),
        ("sectors", "tic,sector", sectors),
    ]
}

pub fn run<T: Send>(seed: u64, work: impl FnOnce(&World) -> T + Send) -> T {
    run_on(files, SOURCES, seed, work)
}

/// Writes the files, declares the sources, and runs `work` on a thread whose stack is large enough
/// for a query's tree.
pub fn run_on<T: Send>(
    files: fn(&mut Rng) -> Files,
    sources: &str,
    seed: u64,
    work: impl FnOnce(&World) -> T + Send,
) -> T {
    let work = || {
        let scratch = tempfile::tempdir().unwrap();
        let mut rng = Rng::with_seed(seed);
        for (name, header, mut rows) in files(&mut rng) {
            rng.shuffle(&mut rows);
            let mut text = format!("{header}\n");
            rows.iter().for_each(|row| writeln!(text, "{row}").unwrap());
            std::fs::write(scratch.path().join(format!("{name}.csv")), text).unwrap();
        }
        let folder = scratch.path().to_str().unwrap().to_owned();
        let mut session = Session::new(Resources::new(Some(1 << 28), Some(1), None), None).unwrap();
        for statement in
            Script::parse("sources", &sources.replace('@', &folder)).unwrap().statements
        {
            session
                .execute(&statement, &WriteOptions::new(Target::Stdout, None, None).unwrap())
                .unwrap();
        }
        work(&World { planner: session.planner(Extent::Whole).unwrap(), folder })
    };
    std::thread::scope(|scope| {
        let thread = std::thread::Builder::new().stack_size(256 << 20).spawn_scoped(scope, work);
        thread.unwrap().join().unwrap()
    })
}

impl World {
    /// Replaces each `@` with the folder of the files.
    pub fn with_paths(&self, text: &str) -> String {
        text.replace('@', &self.folder)
    }

    /// Parses a query and builds its question. The time is the column `t` if there is one, and a
    /// column `label` may look ahead.
    fn ask(&self, query: &str) -> Result<(Script, Question)> {
        let time =
            [" AS t,", " AS t "].iter().any(|alias| query.contains(alias)).then(|| "t".to_owned());
        let script = Script::parse("query", &self.with_paths(query))?;
        Ok((script, Question { time, allowed: vec!["label".to_owned()] }))
    }

    pub fn check(&self, query: &str) -> Result<Verdict> {
        let (script, question) = self.ask(query)?;
        thence_lookahead::check(&self.planner, &script.statements[0], &question)
    }

    pub fn audit(&self, query: &str, cuts: usize) -> Result<Audit> {
        let (script, question) = self.ask(query)?;
        thence_lookahead::audit(
            &self.planner,
            AuditSubject::Query(&script.statements[0]),
            &question,
            cuts,
            &Progress::default(),
        )
    }
}

//! Random data and queries about the hours when the clocks change, audited at every cut.
//!
//! Each relation has a key `k`, a time `t` that is meant to be its known time, and a number `x`.

use fastrand::Rng;

/// The declarations of the files that [`files`] makes, where `@` is their folder.
pub const SOURCES: &str = "
    CREATE SOURCE plain FROM '@/a.csv' WITH (key = 'k', known = 'ts');
    CREATE SOURCE york FROM '@/a.csv' WITH (key = 'k', known = 'ts', timezone = 'America/New_York');
    CREATE SOURCE slow FROM '@/b.csv' WITH (key = 'k', known = 'ts', timezone = 'America/New_York', delay = '90m');
    CREATE SOURCE tokyo FROM '@/b.csv' WITH (key = 'k', known = 'ts', timezone = 'Asia/Tokyo');
    CREATE SOURCE world FROM '@/instants.csv' WITH (key = 'k', known = 'ts');
    CREATE SOURCE daily FROM '@/days.csv' WITH (key = 'k', known = 'ts', timezone = 'America/New_York');
    CREATE SOURCE mixed FROM '@/mixed.csv' WITH (key = 'k', known = 'ts');";

/// Half the seeds have the day when New York's clocks go forward, and half the day when they go back.
pub fn files(rng: &mut Rng) -> Vec<(&'static str, &'static str, Vec<String>)> {
    let days = if rng.bool() {
        ["2024-03-09", "2024-03-10", "2024-03-11"]
    } else {
        ["2024-11-02", "2024-11-03", "2024-11-04"]
    };
    let has_skipped_times = rng.bool();
    let mut rows = |count: usize, first_hour: u32, spell: fn(&str, String, bool) -> String| {
        let row = |_| {
            let (day, hour) = match rng.u32(..4) {
                0 => (days[rng.usize(..3)], rng.u32(..24)),
                _ => (days[1], first_hour + rng.u32(..4)),
            };
            let hour = if hour == 2 && !has_skipped_times { 3 } else { hour };
            let time = spell(day, format!("{hour:02}:{}0:00", rng.u32(..6)), rng.bool());
            format!("{},{time},{}", rng.choice(["A", "B"]).unwrap(), rng.u32(1..1_000))
        };
        (0..count).map(row).collect()
    };
    vec![
        ("a", "k,ts,x", rows(12, 0, |day, clock, _| format!("{day} {clock}"))),
        ("b", "k,ts,x", rows(8, 0, |day, clock, _| format!("{day} {clock}"))),
        ("instants", "k,ts,x", rows(10, 5, |day, clock, _| format!("{day}T{clock}Z"))),
        ("days", "k,ts,x", rows(4, 0, |day, _, _| day.to_owned())),
        (
            "mixed",
            "k,ts,x",
            rows(
                8,
                0,
                |day, clock, has_hour| {
                    if has_hour { format!("{day} {clock}") } else { day.to_owned() }
                },
            ),
        ),
    ]
}

struct Generator(Rng);

pub fn query(seed: u64) -> String {
    let mut generator = Generator(Rng::with_seed(seed));
    let depth = generator.0.u32(1..3);
    let relation = generator.relation(depth);
    format!("SELECT k, {} AS t, x FROM {relation} q", generator.time())
}

impl Generator {
    fn any(&mut self, choices: &[&'static str]) -> &'static str {
        choices[self.0.usize(..choices.len())]
    }

    /// A function of `t`, and most often `t` itself.
    fn time(&mut self) -> &'static str {
        let moved = [
            "t AT TIME ZONE 'America/New_York'",
            "t AT TIME ZONE 'America/New_York'",
            "(t + INTERVAL '1 hour') AT TIME ZONE 'America/New_York'",
            "t + INTERVAL '90 minutes'",
            "t + INTERVAL '1 day'",
            "t - INTERVAL '-1 month'",
            "CAST(t AS TIMESTAMP)",
            "CAST(t AS TIMESTAMPTZ)",
            "CAST(t AS DATE) + 1",
            "date_trunc('hour', t) + INTERVAL '1 hour'",
            "time_bucket(INTERVAL '40 minutes', t) + INTERVAL '30 minutes'",
            "greatest(t, t - INTERVAL '1 hour')",
        ];
        if self.0.bool() { "t" } else { self.any(&moved) }
    }

    fn relation(&mut self, depth: u32) -> String {
        if depth == 0 {
            let source =
                self.any(&["plain", "york", "york", "slow", "tokyo", "world", "daily", "mixed"]);
            let time = if source == "slow" { "ts + INTERVAL '90 minutes'" } else { "ts" };
            return format!("(SELECT k, {time} AS t, x FROM {source})");
        }
        let a = self.relation(depth - 1);
        let time = self.time();
        let source = self.any(&["york", "slow", "tokyo", "world", "daily", "mixed"]);
        let query = match self.0.u32(..7) {
            0 | 1 => {
                let frame = self.any(&[
                    "",
                    "ROWS 2 PRECEDING",
                    "RANGE INTERVAL '1 hour' PRECEDING",
                    "RANGE BETWEEN INTERVAL '1 day' PRECEDING AND INTERVAL '1 minute' PRECEDING",
                    "RANGE BETWEEN UNBOUNDED PRECEDING AND INTERVAL '-1 hour' PRECEDING",
                    "RANGE BETWEEN UNBOUNDED PRECEDING AND INTERVAL '1 month -31 days' PRECEDING",
                ]);
                format!("SELECT k, t, sum(x) OVER (ORDER BY {time} {frame}) AS x FROM {a} a")
            }
            2 => format!("SELECT k, {time} AS t, sum(x) AS x FROM {a} a GROUP BY 1, 2"),
            3 | 4 => format!(
                "SELECT a.k, t, a.x + b.x AS x FROM {a} a ASOF LEFT JOIN {source} b ON a.k = b.k AND {time} >= ts"
            ),
            5 => {
                let known = self.any(&[
                    "b.ts",
                    "b.ts AT TIME ZONE 'America/New_York'",
                    "CAST(b.ts AS DATE)",
                    "b.ts + INTERVAL '90 minutes'",
                ]);
                format!(
                    "SELECT a.k, a.t, a.x + b.x AS x FROM {a} a JOIN {source} b ON a.k = b.k AND {known} <= a.t"
                )
            }
            _ => format!("SELECT * FROM {a} a ORDER BY {time}, x LIMIT 7"),
        };
        format!("({query})")
    }
}

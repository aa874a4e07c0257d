//! Random queries over every operator.
//!
//! Each relation has a key `k`, a date `t` that is meant to be its known time, another date `e`,
//! and a number `x` that takes in whatever each operator computes. Each choice is usually the safe
//! one.

use fastrand::Rng;

struct Generator(Rng);

pub fn query(seed: u64) -> String {
    let mut generator = Generator(Rng::with_seed(seed));
    let depth = generator.0.u32(1..4);
    format!("SELECT k, t AS t, e, x FROM {} q", generator.relation(depth))
}

impl Generator {
    fn any(&mut self, choices: &[&'static str]) -> &'static str {
        choices[self.0.usize(..choices.len())]
    }

    /// Picks a usual choice, or sometimes a risky one. This does not decide the verdict: a safe
    /// choice may leak after an earlier one.
    fn pick(&mut self, usual: &[&'static str], risky: &[&'static str]) -> &'static str {
        if self.0.u32(..100) < 16 { self.any(risky) } else { self.any(usual) }
    }

    fn leaf(&mut self) -> String {
        let usual = [
            "tic AS k, date AS t, date - 3 AS e, close AS x FROM prices",
            "tic AS k, date AS t, date AS e, volume AS x FROM prices",
            "tic AS k, filed AS t, period AS e, eps AS x FROM filings",
            "tic AS k, filed + 5 AS t, period AS e, eps AS x FROM lagged",
            "tic AS k, CAST(ts AS DATE) + 1 AS t, CAST(ts AS DATE) AS e, size AS x FROM trades",
            "p.tic AS k, date AS t, period AS e, eps AS x FROM prices p ASOF LEFT JOIN amended f USING (tic)",
            "p.tic AS k, date AS t, period AS e, eps AS x FROM prices p ASOF JOIN monthly f USING (tic)",
        ];
        let risky = [
            "tic AS k, period AS t, filed AS e, eps AS x FROM filings",
            "tic AS k, filed + 2 AS t, period AS e, eps AS x FROM lagged",
            "tic AS k, CAST(ts AS DATE) AS t, CAST(ts AS DATE) AS e, size AS x FROM trades",
            "tic AS k, filed AS t, period AS e, eps AS x FROM filings FOR SYSTEM_TIME AS OF '2024-03-15'",
        ];
        format!(
            "(SELECT {})",
            if self.0.u32(..16) == 0 { self.any(&risky) } else { self.any(&usual) }
        )
    }

    fn relation(&mut self, depth: u32) -> String {
        if depth == 0 {
            return self.leaf();
        }
        let a = self.relation(depth - 1);
        let other = self.0.u32(..depth).min(1);
        let b = self.relation(other);
        let query = match self.0.u32(..17) {
            0 => self.row_wise(&a),
            1..=3 => self.window(&a),
            4 | 5 => self.group(&a),
            6 => self.choice(&a),
            7 | 8 => self.asof(&a, &b),
            9 | 10 => self.join(&a, &b),
            11 | 12 => self.subquery(&a, &b),
            13 | 14 => self.snapshot(&a),
            15 => self.validity(&a, &b),
            _ => self.set(&a, &b),
        };
        format!("({query})")
    }

    fn row_wise(&mut self, a: &str) -> String {
        let time = self.pick(
            &["t", "t", "t + 1", "last_day(t)", "add_months(t, 1)"],
            &["t - 2", "least(t, e)", "CAST(date_trunc('week', t) AS DATE)"],
        );
        let x = self.any(&[
            "x * 2 + 1",
            "coalesce(x, 0) + (t - e)",
            "unnest([x, x + 1])",
            "CASE WHEN e < t THEN x END",
        ]);
        let rest = self.any(&[
            "",
            "WHERE x % 5 <> 0",
            "WHERE t > '2024-01-25'",
            "JOIN sectors s ON s.tic = k",
            "ORDER BY x DESC",
        ]);
        format!("SELECT k, {time} AS t, e, {x} AS x FROM {a} a {rest}")
    }

    fn window(&mut self, a: &str) -> String {
        let usual = [
            "sum(x) OVER (#)",
            "lag(x) OVER (#)",
            "row_number() OVER (#)",
            "rank() OVER (#)",
            "sum(x) OVER (# ROWS 3 PRECEDING)",
            "first_value(x) OVER (# ROWS 2 PRECEDING)",
            "count(x) OVER (# GROUPS 1 PRECEDING)",
            "t - min(t) OVER (# ROWS BETWEEN UNBOUNDED PRECEDING AND UNBOUNDED FOLLOWING)",
        ];
        let risky = [
            "lead(x) OVER (#)",
            "sum(x) OVER (# ROWS BETWEEN 1 PRECEDING AND 2 FOLLOWING)",
            "ntile(4) OVER (#)",
            "lag(x, -2) OVER (#)",
        ];
        let call = self.pick(&usual, &risky);
        let usual = [
            "PARTITION BY k ORDER BY t",
            "PARTITION BY k ORDER BY t",
            "ORDER BY t, x",
            "PARTITION BY t ORDER BY x DESC",
            "PARTITION BY x % 2 ORDER BY t + 1",
        ];
        let risky = [
            "PARTITION BY k ORDER BY x",
            "ORDER BY k, t",
            "PARTITION BY k ORDER BY t DESC",
            "ORDER BY last_day(t), x",
        ];
        let call = call.replace('#', self.pick(&usual, &risky));
        match self.0.u32(..5) {
            0 => {
                format!("SELECT * FROM {a} a QUALIFY coalesce(CAST({call} AS BIGINT), 1) % 3 <> 1")
            }
            1 => format!(
                "SELECT k, t, lag(t) OVER (PARTITION BY k ORDER BY t) AS e, x + CAST({call} AS BIGINT) AS x FROM {a} a"
            ),
            _ => format!("SELECT k, t, e, x + CAST({call} AS BIGINT) AS x FROM {a} a"),
        }
    }

    fn group(&mut self, a: &str) -> String {
        let x = self.any(&[
            "sum(x)",
            "sum(x) + count(*)",
            "last(x)",
            "first(x ORDER BY t)",
            "sum(x) FILTER (WHERE x > 9)",
        ]);
        let usual = [
            "k, t, max(e) AS e, # GROUP BY k, t",
            "'A' AS k, t, min(e) AS e, # GROUP BY t",
            "k, last_day(t) AS t, max(t) AS e, # GROUP BY 1, 2",
            "k, time_bucket(INTERVAL '1 week', t) + 6 AS t, min(t) AS e, # GROUP BY 1, 2",
            "k, t, max(e) AS e, # GROUP BY t, ROLLUP (k)",
        ];
        let risky = [
            "k, time_bucket(INTERVAL '1 week', t) AS t, max(t) AS e, # GROUP BY 1, 2",
            "k, max(t) AS t, min(t) AS e, # GROUP BY k, x % 7",
            "k, min(t) AS t, min(t) AS e, # GROUP BY k, x % 7",
        ];
        format!(
            "SELECT {}",
            self.pick(&usual, &risky).replace('#', &format!("{x} AS x FROM {a} a"))
        )
    }

    fn choice(&mut self, a: &str) -> String {
        let usual = [
            "SELECT DISTINCT k, t, t AS e, x % 3 AS x FROM # a",
            "SELECT DISTINCT ON (k, x % 20) * FROM # a ORDER BY k, x % 20, t",
            "SELECT * FROM # a ORDER BY t, x LIMIT 90",
            "SELECT 'A' AS k, t, t AS e, coalesce(A, 0) + coalesce(B, 0) AS x FROM (PIVOT # ON k IN ('A', 'B') USING sum(x) GROUP BY t)",
            "SELECT k, t, e, value AS x FROM (UNPIVOT (SELECT *, x + 1 AS y FROM # a) ON x, y)",
        ];
        let risky = [
            "SELECT DISTINCT ON (k, x % 20) * FROM # a ORDER BY k, x % 20, t DESC",
            "SELECT * FROM # a ORDER BY x DESC LIMIT 30",
            "SELECT a.k, a.t, a.e, a.x + i AS x FROM # a POSITIONAL JOIN range(999)",
        ];
        self.pick(&usual, &risky).replace('#', a)
    }

    fn asof(&mut self, a: &str, b: &str) -> String {
        let usual = [
            "a.t >= b.t",
            "a.t > b.t",
            "a.t - 2 >= b.t LATEST BY b.e",
            "a.t >= b.t AND b.x <> a.x WITHIN 9d",
            "a.t >= b.t AND b.x > 20 LATEST BY b.e, b.x",
        ];
        let time = self
            .pick(&usual, &["a.t + 3 >= b.t", "a.t < b.t", "nearest(a.t, b.t)", "a.t >= b.t - 4"]);
        let kind = self.any(&["", "LEFT"]);
        let keys = self.any(&["a.k = b.k AND", "a.k = b.k AND", ""]);
        format!(
            "SELECT a.k, a.t, b.t AS e, a.x + 3 * b.x AS x FROM {a} a ASOF {kind} JOIN {b} b ON {keys} {time}"
        )
    }

    /// A condition between the times of `a` and `b`.
    fn bound(&mut self) -> &'static str {
        let usual = [
            "b.t = a.t",
            "b.t BETWEEN a.t - 3 AND a.t",
            "b.t < a.t AND b.t > a.t - 4",
            "b.t + 1 = a.t",
            "a.t - b.t BETWEEN 0 AND 3",
            "date_trunc('week', b.t) < date_trunc('week', a.t) AND a.t - b.t < 9",
            "date_trunc('month', b.t) = date_trunc('month', a.t) - INTERVAL '1 month' AND a.t - b.t < 6",
        ];
        self.pick(
            &usual,
            &[
                "b.t = a.t + 2",
                "a.t - b.t BETWEEN -1 AND 3",
                "b.t BETWEEN a.t - 1 AND a.t + 2",
                "b.x % 50 = a.x % 50",
                "b.t > a.t AND b.t < a.t + 4",
            ],
        )
    }

    fn join(&mut self, a: &str, b: &str) -> String {
        let both = "a.k, a.t, b.t AS e, a.x + 3 * b.x AS x";
        let on = format!("a.k = b.k AND {}", self.bound());
        match self.0.u32(..7) {
            0 => format!("SELECT {both} FROM {a} a, {b} b WHERE {on}"),
            1 => format!("SELECT {both} FROM {b} b RIGHT JOIN {a} a ON {on}"),
            2 => {
                format!("SELECT a.* FROM {a} a {} JOIN {b} b ON {on}", self.any(&["SEMI", "ANTI"]))
            }
            3 => format!(
                "SELECT k, t, a.e, coalesce(a.x, 0) + coalesce(b.x, 7) AS x FROM {a} a FULL JOIN {b} b USING (k, t)"
            ),
            4 => format!(
                "SELECT {both} FROM {a} a, LATERAL (SELECT * FROM {b} b WHERE {on} ORDER BY b.x LIMIT 2) b"
            ),
            _ => format!("SELECT {both} FROM {a} a {} JOIN {b} b ON {on}", self.any(&["", "LEFT"])),
        }
    }

    fn subquery(&mut self, a: &str, b: &str) -> String {
        let bound = self.bound();
        let rows = format!("FROM {b} b WHERE a.k = b.k AND {bound}");
        let usual = [
            "SELECT k, t, e, x + coalesce((SELECT sum(b.x) #), 0) AS x FROM @ a",
            "SELECT k, t, e, x + (SELECT b.x # ORDER BY b.t DESC LIMIT 1) AS x FROM @ a",
            "SELECT * FROM @ a WHERE EXISTS (SELECT 1 #)",
            "SELECT * FROM @ a WHERE NOT EXISTS (SELECT 1 #)",
            "SELECT * FROM @ a WHERE x % 2 IN (SELECT b.x % 2 #)",
            "SELECT * FROM @ a WHERE t IN (SELECT t FROM $ b)",
        ];
        let risky = [
            "SELECT k, t, e, x + (SELECT sum(x) FROM $ b) AS x FROM @ a",
            "SELECT * FROM @ a WHERE x % 90 IN (SELECT x % 90 FROM $ b)",
            "SELECT * FROM @ a WHERE x < (SELECT avg(x) FROM $ b WHERE b.k = a.k)",
        ];
        self.pick(&usual, &risky).replace('#', &rows).replace('@', a).replace('$', b)
    }

    fn snapshot(&mut self, a: &str) -> String {
        let source = self.any(&["filings", "amended", "moving", "lagged"]);
        let time = self.pick(&["a.t", "a.t", "a.t - 2"], &["a.t + 3", "last_day(a.t)"]);
        let rows = format!("FROM {source} FOR SYSTEM_TIME AS OF {time} f WHERE f.tic = a.k");
        let feature = self.any(&[
            "SELECT sum(eps) # AND period > a.t - 20",
            "SELECT count(DISTINCT eps) FILTER (WHERE period >= a.e) #",
            "SELECT eps # ORDER BY period DESC, eps LIMIT 1",
            "SELECT sum(eps) FROM (SELECT eps # ORDER BY period DESC, eps LIMIT 3)",
            "SELECT max(step) FROM (SELECT eps - lag(eps) OVER (ORDER BY period, eps) AS step #)",
        ]);
        format!(
            "SELECT k, t, e, x + coalesce(({}), 0) AS x FROM {a} a",
            feature.replace('#', &rows)
        )
    }

    fn validity(&mut self, a: &str, b: &str) -> String {
        let usual = ["(until IS NULL OR a.t < until)", "a.t <= coalesce(until, DATE '9999-12-31')"];
        let risky =
            ["a.t < until", "(until IS NULL OR a.t + 2 < until)", "(until IS NULL OR a.t > until)"];
        let end = self.pick(&usual, &risky);
        let order = self.pick(&["t", "t, x"], &["e", "t DESC"]);
        format!(
            "SELECT a.k, a.t, b.t AS e, a.x + 3 * b.x AS x FROM {a} a {} JOIN (
               SELECT *, lead(t) OVER (PARTITION BY k ORDER BY {order}) AS until FROM {b} b) b
             ON a.k = b.k AND a.t >= b.t AND {end}",
            self.any(&["", "LEFT"])
        )
    }

    fn set(&mut self, a: &str, b: &str) -> String {
        let (operator, columns) = match self.any(&["UNION ALL", "UNION", "EXCEPT", "INTERSECT ALL"])
        {
            union @ ("UNION ALL" | "UNION") => (union, "*"),
            other => (other, "k, t, t AS e, 1 AS x"),
        };
        format!(
            "WITH step AS (SELECT {columns} FROM {a} a) SELECT * FROM step {operator} SELECT {columns} FROM {b} b"
        )
    }
}

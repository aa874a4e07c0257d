//! The steps of a proof, and the wording of each: as a line of the proof, or as an error.

use std::sync::Arc;

use datafusion_common::tree_node::{TreeNode, TreeNodeRecursion};
use datafusion_expr::LogicalPlan;
use thence_error::{Message, Setting, message};
use thence_join::Wait;
use thence_kernels::Span;
use thence_parser::Quote;
use thence_plan::logical::{Site, What};
use thence_plan::source::Source;

use super::Prover;
use super::needs::{Needs, StepId};
use super::terms::Term;

/// One use of a proof rule, with the SQL text that it applies to.
pub struct ProofStep {
    pub kind: StepKind,
    pub quote: Option<Quote>,
    /// Identifies the correlated subquery whose rows this step combines, if it does. The cure for a
    /// leak is then to bound the subquery, and not to change the step.
    subquery: Option<Term>,
}

#[derive(Clone, PartialEq)]
pub enum StepKind {
    /// A read of a source, by its index in [`Prover::sources`].
    Source(usize),
    Undeclared(String),
    Volatile,
    /// A call of a function that the host program computes.
    Foreign,
    Snapshot,
    Join,
    /// A backward as-of join on the right side's known time.
    AsOf,
    /// A backward as-of join on some other time, which is named.
    AsOfOther(String),
    AsOfAhead,
    Positional,
    Watermark,
    Window(WindowReach),
    Aggregate {
        keys: Vec<String>,
    },
    GroupOrder,
    Distinct,
    DistinctOn,
    Limit,
    Subquery,
    Recursion,
    /// A query that was run in order to build the plan.
    Evaluated,
    /// An operator that has no rule.
    Unknown,
}

/// Which rows of its partition a window function sees.
#[derive(Clone, PartialEq)]
pub enum WindowReach {
    Whole,
    /// The rows before the current one in the input.
    Unordered,
    Ahead,
    /// The rows with a greater key.
    Falling {
        ranks: bool,
    },
    By {
        key: String,
        nulls_first: bool,
    },
}

impl Prover<'_> {
    /// Adds a step that quotes the innermost site, or the call named `call` if that site has one.
    pub(super) fn step(&mut self, kind: StepKind, call: Option<&str>) -> StepId {
        let site = self.sites.last();
        let (kind, call) = match site.map(|site| &site.what) {
            Some(What::Snapshot) => (StepKind::Snapshot, None),
            Some(What::Select(calls)) => {
                (kind, calls.iter().find(|(name, _)| Some(name.as_str()) == call))
            }
            _ => (kind, None),
        };
        let quote = call.map(|(_, quote)| quote).or(site.map(|site| &site.quote)).cloned();
        self.push(kind, quote)
    }

    /// Adds a step that quotes the first site in `plan`.
    pub(super) fn step_in(&mut self, kind: StepKind, plan: &LogicalPlan) -> StepId {
        let mut quote = None;
        _ = plan.apply(|node| {
            quote = Site::of(node).map(|site| site.mark.quote.clone());
            Ok(if quote.is_some() { TreeNodeRecursion::Stop } else { TreeNodeRecursion::Continue })
        });
        self.push(kind, quote)
    }

    pub(super) fn push(&mut self, kind: StepKind, quote: Option<Quote>) -> StepId {
        use StepKind::{Aggregate, Distinct, DistinctOn, Limit, Window};
        let combines = matches!(kind, Aggregate { .. } | Distinct | DistinctOn | Limit | Window(_));
        let subquery =
            self.outer.last().filter(|outer| combines && outer.is_read).map(|outer| outer.end);
        self.steps.push(ProofStep { kind, quote, subquery });
        self.steps.len() - 1
    }

    /// Adds a step, and returns a need for it that no time bounds.
    pub(super) fn unbounded(&mut self, kind: StepKind, call: Option<&str>) -> Needs {
        Needs::of(Vec::new(), None, self.step(kind, call))
    }
}

/// Returns the SQL for when a row of `source` becomes usable: its known column plus the wait.
fn usable(source: &Source, wait: Wait) -> String {
    let known = source.times.as_ref().map_or("", |declared| &declared.known);
    let wait = match wait.delay {
        Some(Span::Calendar { months, nanos }) => {
            let units = [
                ("days", 86_400_000_000_000),
                ("hours", 3_600_000_000_000),
                ("minutes", 60_000_000_000),
                ("seconds", 1_000_000_000),
                ("nanoseconds", 1),
            ];
            let (unit, length) =
                units.into_iter().find(|(_, length)| nanos % length == 0).expect("the last does");
            let parts = [(i128::from(months), "months"), (nanos / length, unit)]
                .into_iter()
                .filter(|(count, _)| *count > 0);
            let parts: Vec<String> = parts
                .map(|(count, unit)| {
                    format!(
                        "{count} {}",
                        unit.strip_suffix('s').filter(|_| count == 1).unwrap_or(unit)
                    )
                })
                .collect();
            if parts.is_empty() {
                String::new()
            } else {
                format!(" + INTERVAL '{}'", parts.join(" "))
            }
        }
        Some(Span::Number(number)) => format!(" + {number}"),
        Some(Span::BusinessDays(count, _)) => format!(" + {count} business days"),
        None if wait.next_day => " + INTERVAL '1 day'".to_owned(),
        None => String::new(),
    };
    format!("{known}{wait}")
}

/// Returns help on declaring `table` as a source. `table` is a quoted path, or a frame's name.
pub fn how_to_declare(table: &str) -> String {
    match table.starts_with('\'') {
        true => format!(
            "CREATE SOURCE … FROM {table} WITH (known = '…'), or WITH (static = true) if it never changes"
        ),
        false => format!("declare {table} with known=…, or with static=True if it never changes"),
    }
}

impl ProofStep {
    pub fn is_same(&self, other: &Self) -> bool {
        let are_alike = std::mem::discriminant(&self.kind) == std::mem::discriminant(&other.kind);
        self.subquery.is_some() && self.subquery == other.subquery
            || are_alike
                && self
                    .quote
                    .as_ref()
                    .zip(other.quote.as_ref())
                    .is_some_and(|(quote, other)| quote.is_same(other))
    }

    fn words(&self) -> String {
        self.quote.as_ref().map_or("this".to_owned(), Quote::words)
    }

    /// Returns the line that this step adds to a proof, if any.
    pub fn assurance(&self, sources: &[(Arc<Source>, Wait)]) -> Option<String> {
        let words = self.words();
        Some(match &self.kind {
            StepKind::Source(index) => {
                let (source, wait) = &sources[*index];
                format!("a row of {} is known at {}", source.name, usable(source, *wait))
            }
            StepKind::Snapshot => format!("{words} sees no row after that time"),
            StepKind::AsOf | StepKind::AsOfOther(_) | StepKind::AsOfAhead => {
                format!("the as-of join on {words} takes only rows known by then")
            }
            StepKind::Join => format!("the join on {words} takes only rows known by then"),
            StepKind::Window(_) | StepKind::Aggregate { .. } | StepKind::Limit => {
                format!("{words} sees no later row")
            }
            StepKind::Distinct | StepKind::DistinctOn => {
                format!("the DISTINCT of {words} sees no later row")
            }
            StepKind::Subquery => format!("the subquery {words} sees no later row"),
            _ => return None,
        })
    }

    /// Returns why this step may see rows of `source` that were known after `time`, and what to
    /// write instead.
    pub fn fault(&self, source: Option<&(Arc<Source>, Wait)>, time: &str) -> (String, Message) {
        let words = self.words();
        let name = source.map_or("", |(source, _)| &source.name);
        let known = source
            .and_then(|(source, _)| source.times.as_ref())
            .map_or("", |declared| &declared.known);
        let usable = source.map_or(String::new(), |(source, wait)| usable(source, *wait));
        let later = format!("rows of {name} known after the row's {time}");
        let running = format!("OVER (PARTITION BY … ORDER BY {time})");
        let bounded = format!("WHERE inner.{usable} <= outer.{time}");
        let label = message!("; for a label, pass {} with its name", Setting::Allow);
        match if self.subquery.is_some() { &StepKind::Subquery } else { &self.kind } {
            StepKind::Source(_) if known == time && usable != known => (
                format!("a row of {name} is not usable until {usable}"),
                message!("select {} as a column, and name that with {}", usable, Setting::Time),
            ),
            StepKind::Source(_) => (
                format!("a row of {name} is known at {usable}, and nothing shows that to be at or before {time}"),
                format!("stamp each row with {usable}, or keep only rows WHERE {usable} <= {time}").into(),
            ),
            StepKind::Undeclared(path) => (
                format!("{path} is not a declared source, so nothing says when its rows became known"),
                how_to_declare(path).into(),
            ),
            StepKind::Volatile => (
                format!("{words} depends on chance or on the clock, so it is not the same each time"),
                "use the row's own time in place of the clock, and a hash of its keys, such as md5, in place of chance".into(),
            ),
            StepKind::Foreign => (
                format!("nothing says that {words} depends only on the arguments in its own row"),
                "if it does, register it with pure=True; if not, test the query with audit".into(),
            ),
            StepKind::Snapshot => (
                format!("this snapshot can have {later}"),
                format!("take it at each row's own time, with FOR SYSTEM_TIME AS OF {time}; or keep only rows with {time} at or after the snapshot's").into(),
            ),
            StepKind::Join => (
                format!("this join can match {later}"),
                format!("write ASOF LEFT JOIN for the latest row known by then, or add r.{usable} <= l.{time} to its ON").into(),
            ),
            StepKind::AsOf => (
                format!("this as-of join can take {later}, as its left time may be later than that"),
                format!("compare {known} with {time} itself, or with something earlier; with no inequality, the declarations do that").into(),
            ),
            StepKind::AsOfOther(other) => (
                format!("this as-of join goes by {other}, which is not when a row was known, so it can take {later}"),
                format!("compare {name}.{known} with {time}, and put {other} in LATEST BY; with no inequality, the declarations do that").into(),
            ),
            StepKind::AsOfAhead => (
                format!("this as-of join looks forward, to {later}"),
                message!("look backward, with {} >= {}{}", time, known, label),
            ),
            StepKind::Watermark => (
                format!("watermark() follows the order of the input, so it may depend on {later}"),
                message!("leave it out, or name its column with {}", Setting::Allow),
            ),
            StepKind::Positional => (
                format!("a row's position depends on {later}"),
                "join on keys and times instead".into(),
            ),
            StepKind::Window(WindowReach::Whole) => (
                format!("{words} sees its whole partition, including {later}"),
                format!("for a running figure write {running}; for a cross-section, PARTITION BY {time}").into(),
            ),
            StepKind::Window(WindowReach::Unordered) => (
                format!("{words} has no order in time, so it sees {later}"),
                format!("for a running figure write {running}; for a cross-section, PARTITION BY {time}").into(),
            ),
            StepKind::Window(WindowReach::Ahead) => (
                format!("{words} reaches forward, to {later}"),
                message!("use LAG, or a frame that ends at CURRENT ROW{}", label),
            ),
            StepKind::Window(WindowReach::Falling { ranks: true }) | StepKind::DistinctOn => (
                format!("{words} ranks each row against {later}"),
                format!("to get the latest version, keep them all and let an ASOF JOIN choose; to rank, partition by {known} too").into(),
            ),
            StepKind::Window(WindowReach::Falling { .. }) => (
                format!("{words} is in falling order, so it sees {later}"),
                format!("write {running}").into(),
            ),
            StepKind::Window(WindowReach::By { key, nulls_first: true }) => (
                format!("{words} begins with the rows whose {key} is null, and so may see {later}"),
                format!("write ORDER BY {known} NULLS LAST").into(),
            ),
            StepKind::Window(WindowReach::By { key, .. }) => (
                format!("{words} is ordered by {key}, not by when rows were known, so it sees {later}"),
                format!("ORDER BY {known} first; for a cross-section, PARTITION BY {known}").into(),
            ),
            StepKind::Aggregate { keys } if keys.is_empty() => (
                format!("{words} is taken over the whole table, including {later}"),
                format!("for a running figure write {words} OVER (ORDER BY {time}); in a subquery, add {bounded}").into(),
            ),
            StepKind::Aggregate { keys } => (
                format!("a group by {} can hold {later}", keys.join(", ")),
                format!("group by {known} too, or stamp each bucket with its end: window_end, its start plus its width, or last_day({known})").into(),
            ),
            StepKind::GroupOrder => (
                format!("a later step breaks ties by the order of these groups, which depends on {later}"),
                "sort them by all their keys first".into(),
            ),
            StepKind::Distinct => (
                format!("a row of this DISTINCT may be there only because of {later}"),
                format!("keep {known} among its columns, or GROUP BY and stamp each group with min({known})").into(),
            ),
            StepKind::Limit => (
                format!("{words} chooses among all rows, including {later}"),
                format!("choose within each time, with QUALIFY row_number() OVER (PARTITION BY {time} ORDER BY …) <= n").into(),
            ),
            StepKind::Subquery => (
                format!("this subquery sees {later}"),
                format!("read {name} FOR SYSTEM_TIME AS OF outer.{time}, or add {bounded}").into(),
            ),
            StepKind::Recursion => (
                format!("a recursive query may see {later}"),
                "use a window or an as-of join, or test it with thence audit".into(),
            ),
            StepKind::Evaluated => (
                format!("the shape of the query is computed from {later}"),
                "write the values out, as in PIVOT … ON c IN ('a', 'b')".into(),
            ),
            StepKind::Unknown => ("there is no rule for this operator".to_owned(), "test it with thence audit".into()),
        }
    }
}

//! What an `ASOF JOIN` takes from the declarations of the sources on its two sides.

use std::sync::Arc;

use arrow::datatypes::DataType;
use datafusion_common::ScalarValue;
use datafusion_expr::{BinaryExpr, Expr, ExprSchemable, Operator};
use thence_files::Result;
use thence_join::Wait;

use super::from::Pair;
use super::scope::Scope;
use super::sources::is_deletion;
use crate::error::{Ours, wrong};
use crate::functions::IDENTITY;
use crate::plan::{self, Deletions, KeyPair, Lineage};
use crate::source::{Clock, Declared};

pub(super) struct Declarations {
    scopes: [Arc<Scope>; 2],
    lineages: [Lineage; 2],
}

/// What the right side's source adds to a join.
#[derive(Default)]
pub(super) struct Implied {
    pub wait: Wait,
    pub event: Option<Expr>,
    pub deletions: Option<Deletions>,
    pub notices: Vec<String>,
}

impl Declarations {
    pub fn new(pair: &Pair) -> Self {
        let scopes = [pair.left.clone(), pair.right.clone()];
        Self { lineages: scopes.each_ref().map(|scope| Lineage::of(&scope.plan)), scopes }
    }

    fn column(&self, side: usize, place: usize) -> Expr {
        Expr::Column(self.scopes[side].schema().qualified_field(place).into())
    }

    /// The source whose known column is all that `time` reads.
    fn source_of(&self, side: usize, time: &Expr) -> Option<usize> {
        let [column] = time.column_refs().into_iter().collect::<Vec<_>>()[..] else { return None };
        let (place, lineage) =
            (self.scopes[side].schema().maybe_index_of_column(column)?, &self.lineages[side]);
        lineage.known_of(place).filter(|_| {
            side == 0 || !lineage.columns[place].as_ref().is_some_and(|own| own.is_mixed)
        })
    }

    /// The at and the known of a join that spells out neither.
    pub fn times(&self) -> Result<[Expr; 2]> {
        let time = |side: usize| {
            let (lineage, name) = (&self.lineages[side], ["left", "right"][side]);
            let column = lineage.time().map(|place| self.column(side, place));
            column.filter(|column| self.source_of(side, column).is_some()).ok_or_else(|| {
                let reason = match lineage.declared(0) {
                    Some(Declared { known, .. }) => format!("its {name} side does not keep {}.{known} as it is", lineage.sources[0].name),
                    None => format!("its {name} side is not a source with a known time"),
                };
                wrong(format!("this as-of join needs an inequality between a time of each side, since {reason}"))
                    .help("add one such as l.t >= r.t or nearest(l.t, r.t), or declare both with CREATE SOURCE")
            })
        };
        Ok([time(0)?, time(1)?])
    }

    /// Whether the right side declares its times, and this column of it is not one.
    pub fn is_key(&self, right: &Expr) -> bool {
        let (schema, lineage) = (self.scopes[1].schema(), &self.lineages[1]);
        let (Some(declared), Ok(data_type)) = (lineage.declared(0), right.get_type(schema)) else {
            return false;
        };
        let is_declared = |key: &String| {
            lineage.find(0, key).is_some_and(|place| self.column(1, place) == *right)
        };
        declared.key.iter().any(is_declared) || crate::types::is_text(&data_type)
    }

    /// The keys of a join that has no condition at all.
    pub fn keys(&self) -> Result<Vec<KeyPair>> {
        let keys = |side: usize| {
            let lineage = &self.lineages[side];
            let column = |key: &String| Some(self.column(side, lineage.find(0, key)?));
            lineage.declared(0)?.key.iter().map(column).collect::<Option<Vec<_>>>()
        };
        match (keys(0), keys(1)) {
            (_, Some(right)) if right.is_empty() => Ok(Vec::new()),
            (Some(left), Some(right)) if left.len() == right.len() => Ok(left
                .into_iter()
                .zip(right)
                .map(|(left, right)| KeyPair { left, right, nulls_match: false })
                .collect()),
            _ => Err(wrong("the two sides do not declare the same keys")
                .help("say which must match, with ON or USING")),
        }
    }

    pub fn implied(&self, at: &Expr, known: &Expr, pair: &Pair) -> Result<Implied> {
        let [left, right] = &self.lineages;
        let schema = pair.both.schema();
        let zone =
            left.declared(self.source_of(0, at).unwrap_or(0)).and_then(|declared| declared.zone);
        let mut clock = Clock::new(at.get_type(schema).ours()?, zone);
        clock.is_days = is_days(at, schema);
        let known_type = known.get_type(schema).ours()?;
        let Some((source, declared)) =
            self.source_of(1, known).and_then(|own| Some((own, right.declared(own)?)))
        else {
            let wait = Wait { next_day: false, ..Declared::default().wait(&known_type, &clock) };
            return Ok(Implied { wait, ..Implied::default() });
        };
        let mut wait = declared.wait(&known_type, &clock);
        // Whoever writes `filed + 1` has said when the day ends.
        wait.next_day &= matches!(known, Expr::Column(_));

        let mut notices = Vec::new();
        let mut find = |role: &str, name: &String| {
            let found = right.find(source, name).map(|place| self.column(1, place));
            let source = &right.sources[source].name;
            notices.extend(found.is_none().then(|| {
                format!("an as-of join goes without the {role} column of {source}, as its right side does not keep {name}")
            }));
            found
        };
        let event = declared.event.as_ref().and_then(|event| find("event", event));
        let mut deletions = None;
        if let Some(deleted) =
            declared.deleted.as_ref().and_then(|deleted| find("deleted", deleted))
        {
            let keys = declared.key.iter().filter_map(|key| find("key", key));
            let subject = keys.chain(event.clone()).collect();
            deletions = Some(Deletions { test: is_deletion(deleted, schema)?, subject });
        }
        Ok(Implied { wait, event, deletions, notices })
    }
}

/// Whether a time is a date, perhaps moved by whole days, which SQL makes a timestamp of.
fn is_days(time: &Expr, schema: &datafusion_common::DFSchema) -> bool {
    let is_whole = |span: &Expr| matches!(plan::folded(span), Some(ScalarValue::IntervalMonthDayNano(Some(span))) if span.nanoseconds == 0);
    let moves = |moved: &Expr| {
        is_days(if let Expr::Cast(cast) = moved { &cast.expr } else { moved }, schema)
    };
    match time {
        _ if time.get_type(schema).is_ok_and(|own| own == DataType::Date32) => true,
        Expr::BinaryExpr(BinaryExpr { left, op: Operator::Plus | Operator::Minus, right }) => {
            (moves(left) && is_whole(right)) || (moves(right) && is_whole(left))
        }
        Expr::ScalarFunction(call) => call.name() == IDENTITY && is_days(&call.args[0], schema),
        _ => false,
    }
}

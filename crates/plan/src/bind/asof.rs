//! Binds `ASOF JOIN`, sorting its conditions into the time comparison, the keys and the rest.

use std::sync::Arc;

use datafusion_common::{DFSchema, ScalarValue};
use datafusion_expr::utils::conjunction;
use datafusion_expr::{Expr, ExprSchemable, JoinType, LogicalPlanBuilder};
use sqlparser::ast;
use sqlparser::ast::{BinaryOperator, JoinConstraint, Spanned};
use thence_error::{Result, lock, query_error};
use thence_functions::types::is_zoned;
use thence_functions::{BUILT_IN, MapDataFusionError, types};
use thence_join::{Terms, TickWidth, Timing};
use thence_kernels::{Direction, Span, SpanError, Unit};
use thence_parser::clauses::{AsOfClauses, Clause};
use thence_parser::{Point, terms};

use super::Binder;
use super::declarations::{Declarations, Implied, Time};
use super::from::Pair;
use super::later::Masked;
use super::scope::Scope;
use crate::logical::{AsOf, KeyPair, SidesRead};

/// A condition that compares an expression of the left side with one of the right.
enum Across {
    Key(KeyPair),
    Time(Time),
}

fn conjuncts(condition: ast::Expr) -> Vec<ast::Expr> {
    match condition {
        ast::Expr::Nested(inner) => conjuncts(*inner),
        ast::Expr::BinaryOp { left, op: BinaryOperator::And, right } => {
            [*left, *right].into_iter().flat_map(conjuncts).collect()
        }
        other => vec![other],
    }
}

fn sides(expr: &Expr, pair: &Pair) -> SidesRead {
    SidesRead::by(expr, pair.left.schema())
}

impl Binder<'_> {
    /// Plans an inner or a left as-of join of `inputs`. `clauses` are those that follow it, such as `WITHIN`.
    pub fn asof(
        &mut self,
        inputs: [Arc<Scope>; 2],
        mut kind: JoinType,
        constraint: JoinConstraint,
        clauses: &AsOfClauses,
    ) -> Result<Arc<Scope>> {
        let named = clauses.match_condition.as_ref();
        if named.is_some() {
            kind = JoinType::Left;
        }
        let is_using = !matches!(constraint, JoinConstraint::On(_));
        let mut pair = Pair::new(inputs, kind, constraint)?;
        let mut conditions: Vec<_> = pair.conditions.drain(..).flat_map(conjuncts).collect();
        let declarations = Declarations::new(&pair);
        if let (true, None, Some(ast::Expr::BinaryOp { op, right, .. })) =
            (is_using, named, conditions.last_mut())
            && !declarations.is_key(&self.expression((**right).clone(), &pair.both)?)
        {
            *op = BinaryOperator::GtEq;
        }
        let mut keys = Vec::new();
        let is_bare = conditions.is_empty();
        let time = match named {
            Some(named) => {
                let none = || {
                    query_error("MATCH_CONDITION takes an inequality between a time of each side")
                };
                let time = self.time(&mut named.expressions.clone(), &pair);
                Some(time.and_then(|time| time.ok_or_else(none)).point(named.span)?)
            }
            None => self.time(&mut conditions, &pair)?,
        };
        let time = match time {
            Some(time) => time,
            None => {
                let [at, known] = declarations.times()?;
                if is_bare {
                    keys = declarations.keys()?;
                    keys.iter().try_for_each(|key| check_keys(key, &pair))?;
                }
                Time {
                    at,
                    known,
                    direction: Direction::Backward,
                    strict: false,
                    span: sqlparser::tokenizer::Span::empty(),
                }
            }
        };
        let latest_by = clauses.latest_by.as_ref();
        let masked = match time.direction {
            Direction::Backward => {
                let is_inspected = self.state.environment.inspects;
                Masked::new(&pair.left.plan, &pair.right.plan, &time, is_inspected)
                    .point(time.span)?
            }
            _ => Masked { right: pair.right.plan.clone(), masks: Vec::new() },
        };
        let Implied { right, wait, trusts_midnights, event, mut deletions } =
            declarations.implied(&masked.right, &time, latest_by).point(time.span)?;

        let [mut gates, mut filters, mut others] = [(); 3].map(|()| Vec::new());
        for condition in conditions {
            if let Some(Across::Key(key)) = self.across(&condition, &pair)?
                && masked.applied(key.right.clone())? == key.right
            {
                check_keys(&key, &pair).point(condition.span())?;
                keys.push(key);
                continue;
            }
            let condition = masked.applied(self.expression(condition, &pair.both)?)?;
            match sides(&condition, &pair) {
                SidesRead::Neither | SidesRead::Left => gates.push(condition),
                SidesRead::Right => filters.push(condition),
                SidesRead::Both => others.push(condition),
            }
        }

        let tests = keys.iter().map(|key| &key.right).chain(&others);
        // `check` reports an unbounded join itself, in more detail than this notice.
        if !self.state.environment.inspects {
            lock(&self.state.notices).extend(declarations.unbounded(&time, tests));
        }
        let Time { mut at, known, direction, strict, span } = time;
        if direction != Direction::Backward {
            filters.extend(deletions.take().map(|deletions| !deletions.test));
        }
        let mut events = Vec::new();
        for event in latest_by.iter().flat_map(|clause| &clause.expressions) {
            if direction != Direction::Backward {
                return Err(query_error("LATEST BY has no meaning in a join that looks ahead")
                    .point(event.span()));
            }
            let mut planned = self.event(event, &pair);
            if events.is_empty() {
                planned = planned.and_then(|first| as_event(first, pair.both.schema()));
            }
            events.push(planned.point(event.span())?);
        }
        if let (Some(event), []) = (event, &events[..]) {
            events.push(as_event(event, right.schema())?);
        }
        let mut limit = |clause: Option<&Clause>| {
            clause
                .map(|clause| self.duration(&clause.expressions[0]).point(clause.span))
                .transpose()
        };
        let terms = Terms {
            direction,
            strict,
            within: limit(clauses.within.as_ref())?,
            max_age: limit(clauses.max_age.as_ref())?,
            wait,
            // A cut leaves only some of the rows, and the audit has seen them all already.
            trusts_midnights: trusts_midnights || self.state.environment.cut.is_some(),
        };
        let both = pair.left.schema().join(right.schema()).map_df_err()?;
        check_times(&at, &known, events.first(), terms, &both).point(span)?;
        if direction == Direction::Backward && !self.state.environment.inputs.is_live() {
            at = super::declarations::earliest(&pair.left.plan, at)?;
        }

        let has_grown = both.fields().len() > pair.both.schema().fields().len();
        let mut right = LogicalPlanBuilder::from(right);
        if let Some(filter) = conjunction(filters) {
            // A deletion withdraws rows whether or not it meets the condition itself.
            let tests = deletions.iter().map(|deletions| deletions.test.clone());
            let filter = tests.fold(filter, Expr::or);
            right = right.filter(filter).map_df_err()?;
        }
        let inputs = [pair.left.plan.clone(), right.build().map_df_err()?];
        let is_inner = kind == JoinType::Inner;
        let schema = pair.both.schema().clone();
        let gate = conjunction(gates);
        let condition = conjunction(others);
        let join = AsOf {
            inputs,
            schema,
            keys,
            at,
            known,
            events,
            gate,
            condition,
            deletions,
            masks: masked.masks,
            terms,
            is_inner,
        };
        let mut plan = join.plan()?;
        if has_grown {
            let selected = pair.both.schema().columns().into_iter().map(Expr::Column);
            plan = super::nodes::project(plan, selected.collect())?;
        }
        Ok(Scope::showing(plan, pair.visible))
    }

    /// Classifies a condition as a key or a time comparison. Returns `None` if it is neither.
    fn across(&mut self, condition: &ast::Expr, pair: &Pair) -> Result<Option<Across>> {
        use BinaryOperator::{Eq, Gt, GtEq, Lt, LtEq};
        let (first, second, op) = match (condition, terms::as_call(condition)) {
            (ast::Expr::Nested(inner), _) => return self.across(inner, pair),
            (ast::Expr::IsNotDistinctFrom(a, b), _) => (&**a, &**b, Some(&Eq)),
            (ast::Expr::BinaryOp { left, op: op @ (Eq | Gt | GtEq | Lt | LtEq), right }, _) => {
                (&**left, &**right, Some(op))
            }
            (_, Some((name, [a, b]))) if name.value.eq_ignore_ascii_case("nearest") => {
                let Some((a, b)) = terms::plain(a).zip(terms::plain(b)) else { return Ok(None) };
                (a, b, None)
            }
            _ => return Ok(None),
        };
        let first = self.expression(first.clone(), &pair.both)?;
        let second = self.expression(second.clone(), &pair.both)?;
        let (left, right, is_mirrored) = match (sides(&first, pair), sides(&second, pair)) {
            (SidesRead::Left, SidesRead::Right) => (first, second, false),
            (SidesRead::Right, SidesRead::Left) => (second, first, true),
            _ => return Ok(None),
        };
        let direction = match op {
            Some(Eq) => {
                let nulls_match = matches!(condition, ast::Expr::IsNotDistinctFrom(..));
                return Ok(Some(Across::Key(KeyPair { left, right, nulls_match })));
            }
            None => Direction::Nearest,
            Some(op) if matches!(op, Gt | GtEq) != is_mirrored => Direction::Backward,
            Some(_) => Direction::Forward,
        };
        let strict = matches!(op, Some(Gt | Lt));
        let span = condition.span();
        Ok(Some(Across::Time(Time { at: left, known: right, direction, strict, span })))
    }

    /// Removes the time comparison from `conditions` and returns it. Fails if there are several.
    fn time(&mut self, conditions: &mut Vec<ast::Expr>, pair: &Pair) -> Result<Option<Time>> {
        let mut found = None;
        for condition in std::mem::take(conditions) {
            match self.across(&condition, pair)? {
                Some(Across::Time(time)) if found.is_none() => found = Some(time),
                Some(Across::Time(time)) => {
                    let error = query_error(
                        "more than one inequality spans the two sides, so it is not clear which is the time",
                    );
                    let help = "name it, as in ASOF JOIN r MATCH_CONDITION (l.t >= r.t) ON …, which is a left join";
                    return Err(error.help(help).point(time.span));
                }
                _ => conditions.push(condition),
            }
        }
        Ok(found)
    }

    /// Plans one expression of `LATEST BY`.
    fn event(&mut self, event: &ast::Expr, pair: &Pair) -> Result<Expr> {
        // A bare name means the right side's column, even if the left has one too.
        let planned = self
            .expression(event.clone(), &pair.right)
            .or_else(|_| self.expression(event.clone(), &pair.both))?;
        if matches!(sides(&planned, pair), SidesRead::Left | SidesRead::Both) {
            return Err(query_error("LATEST BY takes columns of the right side only"));
        }
        Ok(planned)
    }

    /// Evaluates a constant as a length of time, which may not be negative.
    pub fn duration(&mut self, duration: &ast::Expr) -> Result<Span> {
        // Going through text applies the one rule for a span's sign and length.
        let text = match self.constant(duration.clone())? {
            ScalarValue::IntervalMonthDayNano(Some(span)) => {
                let nanos = i128::from(span.days) * i128::from(Unit::Day.nanos())
                    + i128::from(span.nanoseconds);
                if span.months < 0 || nanos < 0 {
                    "-".to_owned()
                } else {
                    format!("{}mo{nanos}ns", span.months)
                }
            }
            other => other.to_string(),
        };
        text.parse().map_err(|cause: SpanError| {
            query_error(cause.to_string()).help("as in INTERVAL '400 days'")
        })
    }
}

/// Converts a text event, which names a date or a period, to the end of that period.
fn as_event(event: Expr, schema: &DFSchema) -> Result<Expr> {
    let is_text = types::is_text(&event.get_type(schema).map_df_err()?);
    Ok(if is_text { BUILT_IN.scalar["period_end"].call(vec![event]) } else { event })
}

fn check_keys(key: &KeyPair, pair: &Pair) -> Result<()> {
    let [left, right] =
        [&key.left, &key.right].map(|key| key.get_type(pair.both.schema()).map_df_err());
    let left = left?;
    let right = right?;
    thence_functions::types::common_type(&left, &right)
        .map(drop)
        .ok_or_else(|| types::incomparable(&left, &right))
}

/// Fails unless the left, known and event times have types that suit `terms`.
fn check_times(
    at: &Expr,
    known: &Expr,
    event: Option<&Expr>,
    terms: Terms,
    schema: &DFSchema,
) -> Result<()> {
    let mut found = Vec::new();
    for time in [at, known].into_iter().chain(event) {
        let data_type = time.get_type(schema).map_df_err()?;
        if !types::is_calendar(&data_type) && !data_type.is_numeric() && !data_type.is_null() {
            let what = if types::is_text(&data_type) {
                "text".to_owned()
            } else {
                types::name(&data_type)
            };
            let help = "cast it to DATE or TIMESTAMP, or use strptime; either names any value that is not a time";
            return Err(query_error(format!(
                "the time {} is {what}",
                thence_functions::tidy(&time.schema_name().to_string())
            ))
            .help(help));
        }
        found.push(data_type);
    }
    let compared = &found[..if terms.max_age.is_some() { found.len() } else { 2 }];
    if terms.wait.zones.is_none()
        && compared.iter().any(is_zoned)
        && !compared.iter().all(|time| is_zoned(time) || time.is_null())
    {
        let help = "say where the other is, as in t AT TIME ZONE 'America/New_York', or declare its source's timezone";
        return Err(
            query_error("one of these times has a time zone, and the other has none").help(help)
        );
    }
    Timing::declared(&found[0], &found[1], found.get(2), terms, TickWidth::Narrow)
        .map(drop)
        .map_err(|error| {
            query_error(error.message).help(
                "among dates and timestamps a duration is an INTERVAL, and among numbers a number",
            )
        })
}

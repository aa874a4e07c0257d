//! The proof rules for operators that work row by row, and for the leaves of a plan.

use std::sync::Arc;

use arrow::datatypes::DataType;
use datafusion_expr::{Distinct, Expr, LogicalPlan, Operator, SortExpr};
use thence_functions::UsableTime;
use thence_functions::types::is_zoned;
use thence_join::Wait;
use thence_kernels::Zone;
use thence_kernels::calendar::Date;
use thence_plan::logical;
use thence_plan::logical::wide::ColumnIndex;
use thence_plan::logical::{AsKnown, AsOf, KnownTimes, Positional, Site, What};
use thence_plan::source::{Declared, Source, TimeDomain};

use super::Prover;
use super::expression::NarrowRow;
use super::facts::{RowFacts, UpperBound};
use super::needs::{Needs, SeenRows, SharedTerms};
use super::relation::{RowScope, SymbolicRelation, SymbolicValue, needs_of, order_of};
use super::steps::StepKind;
use super::terms::{CLOCK_CHANGE, Nulls, ONE_DAY, OffsetTerm, Term, TermShape, TermTable};

/// The most days by which a day in the `right` zone ends after that date does in the `left`.
fn days_behind([left, right]: [Zone; 2]) -> i128 {
    let [first, last] = [1970, 2100].map(|year| Date { year, month: 1, day: 1 }.days());
    let gap = |day: i64| {
        let instant = i128::from(day) * ONE_DAY;
        left.to_local(instant) - right.to_local(instant)
    };
    // Zones that change their clocks on different dates differ for a week or more.
    let widest = (first..last).step_by(5).map(gap).max().unwrap_or(0);
    (widest.max(0) + ONE_DAY - 1) / ONE_DAY
}

/// The zone by whose clocks `usable` gives the times at which rows become usable, if it has one.
fn zone_of_wait(usable: &Expr) -> Option<Zone> {
    let Expr::ScalarFunction(call) = usable else { return None };
    let [left, _] = call.func.inner().downcast_ref::<UsableTime>()?.wait.instant_zones()?;
    Some(left)
}

impl TermTable {
    /// Returns when a row that is known at `known` becomes usable. This extends [`TermTable::waited`]
    /// with the waits whose length depends on the row.
    pub(super) fn usable_from(
        &mut self,
        known: OffsetTerm,
        data_type: &DataType,
        wait: Wait,
    ) -> OffsetTerm {
        let is_timestamp = self.grain(known) % ONE_DAY != 0;
        let (without, longest) = match wait.zones {
            Some(zones) if wait.days_in_two_zones => {
                (wait.without_day_rule(), days_behind(zones) * ONE_DAY)
            }
            // Only the bare dates among the timestamps wait.
            _ if wait.next_day && is_timestamp => {
                let slack = if is_zoned(data_type) { CLOCK_CHANGE } else { 0 };
                (wait.without_day_rule(), ONE_DAY + slack)
            }
            _ => return self.waited(known, data_type, wait),
        };
        let earliest = self.waited(known, data_type, without);
        if longest == 0 {
            return earliest;
        }
        let latest = self.waited(known.plus(longest), data_type, without);
        let shape = TermShape::Call(format!("usable after {wait:?}"), vec![known]);
        self.derive(shape, self.grain(earliest), |terms, usable| {
            terms.law(earliest, usable, Nulls::Together);
            terms.law(usable, latest, Nulls::Together);
        })
    }
}

impl Prover<'_> {
    pub(super) fn relation(&mut self, plan: &LogicalPlan) -> SymbolicRelation {
        match plan {
            LogicalPlan::TableScan(_) | LogicalPlan::EmptyRelation(_) => {
                self.fresh(plan, &Needs::default())
            }
            LogicalPlan::Values(values) => {
                let row = RowScope { schema: &datafusion_common::DFSchema::empty(), columns: &[] };
                let computed =
                    values.values.iter().flatten().filter(|expr| expr.as_literal().is_none());
                let needs = needs_of(&self.values(computed, row));
                self.fresh(plan, &needs)
            }
            LogicalPlan::SubqueryAlias(alias) => self.relation(&alias.input),
            LogicalPlan::Subquery(subquery) => self.relation(&subquery.subquery),
            LogicalPlan::Projection(projection) => {
                let input = self.relation(&projection.input);
                let index = ColumnIndex::new(projection.input.schema());
                let value =
                    |expr| self.value(expr, NarrowRow::new(expr, &index, &input.columns).row());
                SymbolicRelation { columns: projection.expr.iter().map(value).collect(), ..input }
            }
            LogicalPlan::Filter(filter) => {
                let tightened = super::joins::tightened(&filter.input, &filter.predicate);
                let mut input = self.relation(tightened.as_ref().unwrap_or(&filter.input));
                let row = RowScope { schema: filter.input.schema(), columns: &input.columns };
                let needs = self.condition(&filter.predicate, row, &mut input.facts);
                input.rows.add(&needs);
                self.moor(input)
            }
            LogicalPlan::Sort(sort) if sort.fetch.is_none() => {
                let input = self.relation(&sort.input);
                self.sort(input, &sort.input, &sort.expr)
            }
            LogicalPlan::Unnest(unnest) => {
                let input = self.relation(&unnest.input);
                let lists = unnest.list_type_columns.iter().map(|(index, _)| *index);
                let is_changed = |index: &usize| {
                    lists.clone().any(|list| list == *index)
                        || unnest.struct_type_columns.contains(index)
                };
                let mut columns = Vec::new();
                for (index, field) in unnest.dependency_indices.iter().zip(plan.schema().fields()) {
                    let column = input.columns[*index].clone();
                    let point = if is_changed(index) {
                        self.terms.fresh(field.data_type())
                    } else {
                        column.point
                    };
                    columns.push(SymbolicValue { point, ..column });
                }
                let rows = needs_of(lists.map(|index| &input.columns[index])).with(&input.rows);
                SymbolicRelation { columns, rows, unique: None, ..input }
            }
            LogicalPlan::Union(union) => {
                let inputs = union.inputs.iter().map(|input| self.relation(input)).collect();
                self.union(inputs, plan.schema().fields().iter().map(|field| field.data_type()))
            }
            LogicalPlan::Aggregate(aggregate) => self.aggregate(aggregate),
            LogicalPlan::Distinct(Distinct::All(input)) => self.distinct(input),
            LogicalPlan::Distinct(Distinct::On(distinct)) => self.distinct_on(distinct),
            LogicalPlan::Window(window) => self.window(window),
            LogicalPlan::Limit(limit) => self.limit(limit),
            LogicalPlan::Join(join) => self.join(join),
            LogicalPlan::RecursiveQuery(_) => self.whole(plan, StepKind::Recursion),
            _ => {
                if let Some(site) = Site::of(plan) {
                    self.site(site)
                } else if let Some(join) = logical::extension::<AsOf>(plan) {
                    self.asof(join)
                } else if let Some(snapshot) = logical::extension::<AsKnown>(plan) {
                    self.as_known(snapshot)
                } else if let Some(watermarked) = logical::extension::<logical::Watermarked>(plan) {
                    // The watermark depends on the earlier rows of the input, whenever those were
                    // known.
                    let mut input = self.relation(&watermarked.input);
                    if watermarked.shows {
                        let needs = self.unbounded(StepKind::Watermark, None);
                        input.columns.push(SymbolicValue {
                            point: self.terms.fresh(&DataType::Null),
                            needs,
                        });
                    }
                    input
                } else if logical::extension::<Positional>(plan).is_some() {
                    self.whole(plan, StepKind::Positional)
                } else {
                    let needs = self.unbounded(StepKind::Unknown, None);
                    SymbolicRelation { rows: needs, ..self.fresh(plan, &Needs::default()) }
                }
            }
        }
    }

    fn fresh(&mut self, plan: &LogicalPlan, needs: &Needs) -> SymbolicRelation {
        let fields = plan.schema().fields().iter();
        let columns = fields.map(|field| SymbolicValue {
            point: self.terms.fresh(field.data_type()),
            needs: needs.clone(),
        });
        SymbolicRelation { columns: columns.collect(), ..SymbolicRelation::default() }
    }

    fn site(&mut self, Site { input, mark }: &Site) -> SymbolicRelation {
        self.sites.push(mark.clone());
        let mut relation = self.relation(input);
        match &mark.what {
            What::Source(source) => self.source(source, input, &mut relation),
            What::File(path) => {
                relation.rows = self.unbounded(StepKind::Undeclared(path.clone()), None)
            }
            _ => {}
        }
        self.sites.pop();
        relation
    }

    /// Adds the needs of a source: each row depends on itself from when it is usable, and so does each
    /// value that is known later.
    fn source(&mut self, source: &Arc<Source>, plan: &LogicalPlan, rows: &mut SymbolicRelation) {
        let Some(declared) = &source.times else {
            self.statics.insert(source.name.clone());
            return;
        };
        let index_of =
            |name: &str| plan.schema().fields().iter().position(|field| field.name() == name);
        let needs = match index_of(&declared.known) {
            Some(known) => self.usable_at(
                source.clone(),
                rows.columns[known].point,
                &KnownTimes::of(plan, declared),
            ),
            None => self.unbounded(StepKind::Unknown, None),
        };
        rows.rows.add(&needs);
        for later in &declared.later {
            let Some(((value, known), (_, times))) =
                index_of(&later.name).zip(index_of(&later.known)).zip(later.times(plan).ok())
            else {
                return rows.rows.add(&self.unbounded(StepKind::Unknown, None));
            };
            // For the proof's wording, the column is a source of its own.
            let of_column = Source {
                name: format!("{}.{}", source.name, later.name),
                times: Some(Declared { known: later.known.clone(), ..declared.clone() }),
                ..Source::clone(source)
            };
            let needs = self.usable_at(of_column.into(), rows.columns[known].point, &times);
            rows.columns[value].needs.add(&needs);
        }
    }

    /// Returns the need of something of `source` that is known at `known`.
    fn usable_at(&mut self, source: Arc<Source>, known: OffsetTerm, times: &KnownTimes) -> Needs {
        let declared = source.times.as_ref().expect("it has a known time");
        let data_type = &times.data_type;
        let clock = self
            .stamp
            .map_or(TimeDomain::new(data_type.clone(), None), |stamp| stamp.clock.clone());
        if let Err(error) = declared.check_comparable(&source.name, times, &clock) {
            self.failure.get_or_insert(error);
        }
        let wait = declared.local_wait(times, &clock).unwrap_or(declared.wait(times, &clock));
        self.terms.add_known_time(known.term);
        let point = self.terms.usable_from(known, data_type, wait);
        // Days in two zones are compared by the result's calendar, and never as instants.
        self.sources.push((source.clone(), Wait { zones: wait.instant_zones(), ..wait }));
        let source = self.sources.len() - 1;
        // A row with no known time is never known.
        Needs::of(
            vec![UpperBound { point, is_sure: false }],
            Some(source),
            self.step(StepKind::Source(source), None),
        )
    }

    /// Records that the first of two `times` is at most the second. Returns the second, and its instant.
    pub(super) fn usable_by(
        &mut self,
        times: [&Expr; 2],
        row: RowScope<'_>,
        facts: &mut RowFacts,
    ) -> [Term; 2] {
        self.compared(times, Operator::LtEq, row, facts);
        let zone = zone_of_wait(times[0]);
        let [usable, time] = times.map(|time| self.value(time, row).point);
        let instant = self.terms.in_zone(time, &row.type_of(times[1]), zone);
        // In a zone, a later reading of the clock is never an earlier instant.
        if zone.is_some() {
            let usable = self.terms.in_zone(usable, &row.type_of(times[0]), zone);
            facts.at_most(&self.terms, usable, instant);
        }
        [time.term, instant.term]
    }

    /// The rule for a snapshot. A row is in it if it is usable by the snapshot's time, and no other
    /// row with its identity that is usable by then has ended it.
    fn as_known(&mut self, snapshot: &AsKnown) -> SymbolicRelation {
        let mut input = self.relation(&snapshot.input);
        let row = RowScope { schema: snapshot.input.schema(), columns: &input.columns };
        let operands = [&snapshot.usable, snapshot.written_time()];
        self.usable_by(operands, row, &mut input.facts);
        let mut needs = needs_of(&self.values(operands, row));
        let identity = self.values(&snapshot.identity, row);
        let read = [&snapshot.known]
            .into_iter()
            .chain(&snapshot.ends_earlier)
            .chain(&snapshot.is_deletion);
        needs = needs.with(&needs_of(&identity)).with(&needs_of(&self.values(read, row)));
        input.rows.add(&needs);
        if snapshot.ends_earlier.is_some() {
            let shared = self.shared(identity.iter().map(|value| value.point.term));
            let step = self.step(StepKind::Snapshot, None);
            let seen = SeenRows { facts: &input.facts, shared: &shared };
            let others = self.gather(&input.rows.clone().with(&input.order), seen, step);
            input.rows.add(&others);
        }
        input
    }

    pub(super) fn sort(
        &mut self,
        input: SymbolicRelation,
        plan: &LogicalPlan,
        keys: &[SortExpr],
    ) -> SymbolicRelation {
        let values = self.values(keys.iter().map(|key| &key.expr), input.row(plan));
        let sorted = keys.first().and_then(|key| order_of(key, &values[0]));
        SymbolicRelation { order: needs_of(&values).with(&input.ties(&values)), sorted, ..input }
    }

    /// The rule for a union. Each row comes from one of `inputs`, and has that input's needs in
    /// terms of the new columns.
    pub(super) fn union<'t>(
        &mut self,
        inputs: Vec<SymbolicRelation>,
        types: impl Iterator<Item = &'t DataType>,
    ) -> SymbolicRelation {
        let points: Vec<OffsetTerm> = types.map(|data_type| self.terms.fresh(data_type)).collect();
        let shared = self.shared(points.iter().map(|point| point.term));
        let columns =
            points.iter().map(|&point| SymbolicValue { point, needs: Needs::default() }).collect();
        let mut union = SymbolicRelation { columns, ..SymbolicRelation::default() };
        for mut input in inputs {
            for (input_column, &point) in input.columns.iter().zip(&points) {
                input.facts.same(&self.terms, input_column.point, point);
            }
            let gathered = |needs: &Needs| {
                self.restated(needs, SeenRows { facts: &input.facts, shared: &shared })
            };
            union.rows.add(&gathered(&input.rows));
            union.order.add(&gathered(&input.order));
            for (column, input_column) in union.columns.iter_mut().zip(&input.columns) {
                column.needs.add(&gathered(&input_column.needs));
            }
        }
        union
    }

    /// The rule for an operator in which any row may depend on any other.
    fn whole(&mut self, plan: &LogicalPlan, kind: StepKind) -> SymbolicRelation {
        let mut needs = Needs::default();
        for input in plan.inputs() {
            let input = self.relation(input);
            needs = needs.with(&input.rows).with(&input.order).with(&needs_of(&input.columns));
        }
        let step = self.step(kind, None);
        let rows = self.gather(
            &needs,
            SeenRows { facts: &RowFacts::default(), shared: &SharedTerms::default() },
            step,
        );
        SymbolicRelation { rows, ..self.fresh(plan, &Needs::default()) }
    }
}

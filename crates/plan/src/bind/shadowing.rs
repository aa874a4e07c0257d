//! Renames `WITH` queries that shadow an enclosing one, which DataFusion does not allow.
//!
//! Each is planned under its name and a height: how deeply queries of that name nest within it. So
//! among those in scope, the innermost has the least height.

use std::ops::ControlFlow;

use foldhash::HashMap;
use sqlparser::ast::{Query, Visit, Visitor};
use thence_files::input::fold_name;

/// The most `WITH` queries of one name that can be in scope at once.
const MAX_HEIGHT: usize = 8;

/// A visitor that tracks the current and the greatest nesting depth of each `WITH` name.
#[derive(Default)]
struct Heights {
    open: HashMap<String, usize>,
    greatest: HashMap<String, usize>,
}

fn defined(query: &Query) -> impl Iterator<Item = String> {
    query.with.iter().flat_map(|with| &with.cte_tables).map(|cte| fold_name(&cte.alias.name.value))
}

impl Visitor for Heights {
    type Break = ();

    fn pre_visit_query(&mut self, query: &Query) -> ControlFlow<()> {
        for name in defined(query) {
            let open = self.open.entry(name.clone()).or_default();
            *open += 1;
            let greatest = self.greatest.entry(name).or_default();
            *greatest = (*greatest).max(*open);
        }
        ControlFlow::Continue(())
    }

    fn post_visit_query(&mut self, query: &Query) -> ControlFlow<()> {
        defined(query).for_each(|name| *self.open.entry(name).or_default() -= 1);
        ControlFlow::Continue(())
    }
}

fn numbered(folded: &str, height: usize) -> String {
    if height <= 1 { folded.to_owned() } else { format!("{folded}#{}", height.min(MAX_HEIGHT)) }
}

/// Gives a query's own `WITH` queries the names that they are planned under.
pub fn rename(query: &mut Query) {
    if query.with.is_none() {
        return;
    }
    let mut heights = Heights::default();
    _ = query.visit(&mut heights);
    for named in query.with.iter_mut().flat_map(|with| &mut with.cte_tables) {
        let folded = fold_name(&named.alias.name.value);
        named.alias.name.value = numbered(&folded, heights.greatest[&folded]);
    }
}

/// The names that a `WITH` query may be planned under, innermost first.
pub fn candidates(folded: &str) -> impl Iterator<Item = String> {
    (1..=MAX_HEIGHT).map(move |height| numbered(folded, height))
}

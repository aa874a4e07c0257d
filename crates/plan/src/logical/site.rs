//! Sites: plan nodes that compute nothing, and record what the user wrote at that point. None is
//! left in a plan that runs.

use std::cmp::Ordering;
use std::fmt;
use std::hash::{Hash, Hasher};
use std::sync::Arc;

use datafusion_common::DFSchemaRef;
use datafusion_common::tree_node::Transformed;
use datafusion_expr::{Expr, Extension, LogicalPlan, UserDefinedLogicalNodeCore};
use thence_parser::Quote;

use crate::source::Source;

#[derive(Clone, Debug)]
pub struct Site {
    pub input: LogicalPlan,
    pub mark: Arc<SiteMark>,
}

/// What a [`Site`] records: the kind of construct, and its text in the script.
#[derive(Debug)]
pub struct SiteMark {
    pub what: What,
    pub quote: Quote,
}

/// The kind of SQL construct that a [`Site`] marks.
#[derive(Debug)]
pub enum What {
    Source(Arc<Source>),
    /// A table of which nothing is declared: a path in quotes, or a name.
    File(String),
    /// `FOR SYSTEM_TIME AS OF`.
    Snapshot,
    Join,
    /// The input of a `LIMIT`.
    Limited,
    /// A `SELECT`, with each call of an aggregate, a window or a volatile function, under
    /// DataFusion's name for the call.
    Select(Vec<(String, Quote)>),
}

impl Site {
    pub fn plan(input: LogicalPlan, what: What, quote: Quote) -> LogicalPlan {
        let node = Arc::new(Self { input, mark: Arc::new(SiteMark { what, quote }) });
        LogicalPlan::Extension(Extension { node })
    }

    pub fn of(plan: &LogicalPlan) -> Option<&Self> {
        super::extension(plan)
    }

    pub(crate) fn strip(plan: LogicalPlan) -> datafusion_common::Result<LogicalPlan> {
        let bare = |plan: LogicalPlan| {
            Ok(Self::of(&plan)
                .map(|site| Transformed::yes(site.input.clone()))
                .unwrap_or(Transformed::no(plan)))
        };
        Ok(plan.transform_up_with_subqueries(bare)?.data)
    }
}

impl PartialEq for Site {
    fn eq(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.mark, &other.mark) && self.input == other.input
    }
}

impl Eq for Site {}

impl Hash for Site {
    fn hash<H: Hasher>(&self, state: &mut H) {
        self.input.hash(state);
    }
}

impl PartialOrd for Site {
    fn partial_cmp(&self, other: &Self) -> Option<Ordering> {
        (self == other).then_some(Ordering::Equal)
    }
}

impl UserDefinedLogicalNodeCore for Site {
    fn name(&self) -> &str {
        "Site"
    }

    fn inputs(&self) -> Vec<&LogicalPlan> {
        vec![&self.input]
    }

    fn schema(&self) -> &DFSchemaRef {
        self.input.schema()
    }

    fn expressions(&self) -> Vec<Expr> {
        Vec::new()
    }

    fn fmt_for_explain(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str("Site")
    }

    fn with_exprs_and_inputs(
        &self,
        _: Vec<Expr>,
        mut inputs: Vec<LogicalPlan>,
    ) -> datafusion_common::Result<Self> {
        Ok(Self { input: inputs.remove(0), mark: self.mark.clone() })
    }
}

//! What a session has created. Names are kept folded.

use std::collections::BTreeMap;
use std::sync::Arc;

use datafusion_expr::ScalarUDF;
use sqlparser::ast::{Expr, Ident, Query};

use crate::source::Source;
use crate::syntax::Text;

#[derive(Clone, Default)]
pub struct Catalog {
    /// A view is planned afresh at each use, so it sees its files as they then are.
    pub views: BTreeMap<String, Arc<View>>,
    /// No source has the name of a view.
    pub sources: BTreeMap<String, Arc<Source>>,
    pub macros: BTreeMap<String, Arc<Macro>>,
    /// Each is called by a macro, which has the name that the user gave.
    pub scripts: BTreeMap<String, Arc<ScalarUDF>>,
}

#[derive(Clone, Debug)]
pub struct View {
    pub columns: Vec<Ident>,
    pub query: Query,
    pub text: Arc<Text>,
}

#[derive(Clone, Debug)]
pub struct Macro {
    pub parameters: Vec<String>,
    pub body: Expr,
}

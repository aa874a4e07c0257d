//! What a session has created. Names are kept folded.

use std::collections::BTreeMap;
use std::sync::Arc;

use datafusion_expr::ScalarUDF;
use sqlparser::ast::{Expr, Ident, Query};
use thence_files::Result;
use thence_files::input::fold_name;

use crate::error::wrong;
use crate::functions::{self, Foreign};
use crate::source::Source;
use crate::syntax::{Statement, Text};

#[derive(Clone, Default)]
pub struct Catalog {
    /// A view is planned afresh at each use, so it sees its files as they then are.
    pub(crate) views: BTreeMap<String, Arc<View>>,
    /// No source has the name of a view, and no foreign function that of a macro.
    pub(crate) sources: BTreeMap<String, Arc<Source>>,
    pub(crate) macros: BTreeMap<String, Arc<Macro>>,
    pub(crate) foreign: BTreeMap<String, Arc<Foreign>>,
    /// Each is called by a macro, which has the name that the user gave.
    pub(crate) scripts: BTreeMap<String, Arc<ScalarUDF>>,
    /// The words of the statement that made each view and function.
    definitions: BTreeMap<String, Arc<[String]>>,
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

/// Each addition takes the place of anything of its kind that has its name.
impl Catalog {
    pub fn add_source(&mut self, source: Source) {
        self.views.remove(&fold_name(&source.name));
        self.sources.insert(fold_name(&source.name), Arc::new(source));
    }

    pub(crate) fn add_view(&mut self, name: &str, view: View) {
        self.sources.remove(&fold_name(name));
        self.views.insert(fold_name(name), Arc::new(view));
    }

    /// Names a statement's query.
    pub fn add_query(&mut self, name: &str, statement: &Statement) -> Result<()> {
        let query = statement.query().ok_or_else(|| wrong("only a query can be a view"))?.clone();
        self.add_view(name, View { columns: Vec::new(), query, text: statement.text.clone() });
        self.remember(name, statement, true);
        Ok(())
    }

    pub fn add_function(&mut self, mut function: Foreign) -> Result<()> {
        function.name = fold_name(&function.name);
        if functions::names().any(|own| own == function.name) {
            return Err(wrong(format!("{} is a built-in function", function.name))
                .help("choose another name"));
        }
        self.macros.remove(&function.name);
        self.foreign.insert(function.name.clone(), Arc::new(function));
        Ok(())
    }

    pub(crate) fn remember(&mut self, name: &str, statement: &Statement, replaces: bool) {
        if replaces || !self.definitions.contains_key(&fold_name(name)) {
            self.definitions.insert(fold_name(name), statement.words.clone());
        }
    }

    /// A statement, and all that it uses. Spacing, comments, and how a broker is reached are left out.
    /// A checkpoint holds a hash of this, so it must not change from one release to the next.
    pub fn describe(&self, statement: &Statement) -> String {
        let (mut lines, mut pending) = (BTreeMap::new(), vec![statement.words.clone()]);
        while let Some(words) = pending.pop() {
            for name in words.iter().map(|word| fold_name(word.trim_matches('"'))) {
                if let Some(source) = self.sources.get(&name) {
                    lines.insert(name, source.describe());
                } else if let Some(own) = self.definitions.get(&name)
                    && lines.insert(name, own.join(" ")).is_none()
                {
                    pending.push(own.clone());
                }
            }
        }
        lines
            .iter()
            .map(|(name, line)| format!("{name}: {line}\n"))
            .chain([statement.words.join(" ")])
            .collect()
    }

    pub(crate) fn has_relation(&self, folded: &str) -> bool {
        self.views.contains_key(folded) || self.sources.contains_key(folded)
    }

    pub(crate) fn has_function(&self, folded: &str) -> bool {
        self.macros.contains_key(folded) || self.foreign.contains_key(folded)
    }
}

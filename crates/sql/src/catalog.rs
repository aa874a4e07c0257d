//! What a session has created. Names are kept folded.

use std::collections::BTreeMap;
use std::sync::Arc;

use datafusion_expr::ScalarUDF;
use sqlparser::ast::{Expr, Ident, Query};
use thence_files::input::fold_name;
use thence_files::{Error, ErrorKind, Result};
use thence_store::{Lease, Object};

use crate::error::query_error;
use crate::functions::{self, Foreign};
use crate::source::Source;
use crate::syntax::{Command, Statement, Text};
use crate::tables::{Database, Stored, Transaction};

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

    /// The text of those that are the session's own.
    pub(crate) recipes: BTreeMap<String, Arc<str>>,

    /// Where its queries and its tables' tasks run, if not here.
    pub cluster: Option<Arc<dyn thence_exchange::Cluster>>,
    pub database: Option<Arc<Database>>,
    /// Whether the session keeps its definitions to itself, even with a database.
    pub is_private: bool,
    pub(crate) skips_indexes: bool,
    /// In one that has been [resolved](Self::resolved), the database's definitions.
    pub(crate) stored: Option<Arc<Stored>>,
    /// The [sequence](thence_store::Catalog::sequence) of those definitions.
    pub(crate) sequence: u64,
    /// Keeps their tables from being deleted.
    pub(crate) lease: Option<Arc<Lease>>,
    /// The session's latest, which may have ended. Copies of the catalog share it.
    pub(crate) transaction: Option<Arc<Transaction>>,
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

/// A function and a view may have one name.
fn key(object: Object, folded: &str) -> String {
    if object == Object::Function { format!("{folded}(") } else { folded.to_owned() }
}

/// Each addition takes the place of anything of its kind that has its name.
impl Catalog {
    /// One that sees a database, and stores no definition in it.
    pub fn private(database: Option<Arc<Database>>) -> Self {
        Self { database, is_private: true, ..Self::default() }
    }

    /// One that sees the database as this one does, with none of the session's own definitions.
    pub fn shared(&self) -> Self {
        Self { transaction: self.transaction.clone(), ..Self::private(self.database.clone()) }
    }

    /// The database's definitions as they now are, with those of any open transaction, and their sequence.
    pub fn definitions_now(&self) -> Result<(Arc<Stored>, u64)> {
        let database = self.database()?;
        let (stored, sequence) = database.stored_and_sequence()?;
        match self.transaction() {
            Some(transaction) => Ok((transaction.overlay(stored, database)?, sequence)),
            None => Ok((stored, sequence)),
        }
    }

    /// Whether the session or its database defines this name. Tables, views and sources share theirs.
    pub fn has(&self, object: Object, name: &str) -> Result<bool> {
        let is_temporary = match object {
            Object::Function => self.has_function(&fold_name(name)),
            Object::Pipeline => false,
            Object::Table | Object::View | Object::Source => self.has_relation(&fold_name(name)),
        };
        if is_temporary || self.database.is_none() {
            return Ok(is_temporary);
        }
        Ok(self.definitions_now()?.0.entry(object, name).is_some())
    }

    pub(crate) fn database(&self) -> Result<&Arc<Database>> {
        let error =
            || Error::new(ErrorKind::Usage, "tables are kept in a database, and there is none");
        self.database.as_ref().ok_or_else(|| {
            error().help("name its folder with --db DIR, or in Python with thence.connect(DIR)")
        })
    }

    /// With what the database now has, behind the session's own.
    pub(crate) fn resolved(&self) -> Result<Self> {
        let mut all = self.clone();
        let Some(database) = &self.database else { return Ok(all) };
        let lease = database.store.lease();
        let (stored, sequence) = self.definitions_now()?;
        let Self { views, macros, scripts, definitions, .. } = &stored.catalog;
        all.views.extend(
            views
                .iter()
                .filter(|own| !self.has_relation(own.0))
                .map(|(name, own)| (name.clone(), own.clone())),
        );
        all.macros.extend(
            macros
                .iter()
                .filter(|own| !self.has_function(own.0))
                .map(|(name, own)| (name.clone(), own.clone())),
        );
        all.scripts = scripts.clone().into_iter().chain(all.scripts).collect();
        all.definitions = definitions.clone().into_iter().chain(all.definitions).collect();
        Ok(Self { stored: Some(stored), sequence, lease, ..all })
    }

    /// The folded names of its tables, views and sources.
    pub(crate) fn relations(&self) -> impl Iterator<Item = &str> {
        let stored = self
            .stored
            .iter()
            .flat_map(|own| own.entries.0.keys())
            .filter_map(|own| own.strip_prefix(&Object::Table.key("")));
        self.views.keys().chain(self.sources.keys()).map(String::as_str).chain(stored)
    }

    /// Drops one of the session's own, and returns whether it was there.
    pub(crate) fn remove(&mut self, object: Object, folded: &str) -> bool {
        let was_there = match object {
            Object::View => self.views.remove(folded).is_some(),
            Object::Source => self.sources.remove(folded).is_some(),
            Object::Function => {
                self.scripts.remove(&format!("rhai_{folded}"));
                self.macros.remove(folded).is_some() || self.foreign.remove(folded).is_some()
            }
            Object::Table | Object::Pipeline => false,
        };
        self.definitions.retain(|name, _| !was_there || name != folded);
        self.recipes.retain(|name, _| !was_there || name != &key(object, folded));
        was_there
    }

    pub fn add_source(&mut self, source: Source) {
        self.views.remove(&fold_name(&source.name));
        self.recipes.remove(&fold_name(&source.name));
        self.sources.insert(fold_name(&source.name), Arc::new(source));
    }

    pub(crate) fn add_view(&mut self, name: &str, view: View) {
        self.sources.remove(&fold_name(name));
        self.views.insert(fold_name(name), Arc::new(view));
    }

    /// Names a statement's query.
    pub fn add_query(&mut self, name: &str, statement: &Statement) -> Result<()> {
        let query =
            statement.planned().ok_or_else(|| query_error("only a query can be a view"))?.clone();
        let columns = if let Command::CreateView { columns, .. } = &statement.command {
            columns.clone()
        } else {
            Vec::new()
        };
        self.add_view(name, View { columns, query, text: statement.text.clone() });
        self.remember(name, statement, true);
        Ok(())
    }

    pub fn add_function(&mut self, mut function: Foreign) -> Result<()> {
        function.name = fold_name(&function.name);
        if functions::names().any(|own| own == function.name) {
            return Err(query_error(format!("{} is a built-in function", function.name))
                .help("choose another name"));
        }
        self.macros.remove(&function.name);
        self.foreign.insert(function.name.clone(), Arc::new(function));
        Ok(())
    }

    pub(crate) fn remember(&mut self, name: &str, statement: &Statement, replaces: bool) {
        if replaces || !self.definitions.contains_key(&fold_name(name)) {
            match statement.command {
                Command::CreateSource { .. } => {}
                Command::CreateFunction { .. } => {
                    _ = self
                        .recipes
                        .insert(key(Object::Function, &fold_name(name)), statement.sql().into())
                }
                _ => _ = self.recipes.insert(fold_name(name), statement.sql().into()),
            }
            let (head, rest) = statement.words.split_at(statement.words.len().min(5));
            // Saying the same again, with OR REPLACE, makes no other job of those that use it.
            let is_plain =
                |own: &&String| head[0] != "create" || !["or", "replace"].contains(&own.as_str());
            self.definitions.insert(
                fold_name(name),
                head.iter().filter(is_plain).chain(rest).cloned().collect(),
            );
        }
    }

    /// A statement, and all that it uses. Spacing, comments, and how a broker is reached are left out.
    /// A checkpoint holds a hash of this, so it must not change from one release to the next.
    pub(crate) fn describe(
        &self,
        statement: &Statement,
        stored: impl Fn(&str) -> Result<Option<Source>>,
    ) -> Result<String> {
        let mut lines = BTreeMap::new();
        let mut pending = vec![statement.job_words()];
        while let Some(words) = pending.pop() {
            for name in words.iter().map(|word| fold_name(word.trim_matches('"'))) {
                if let Some(source) = self.sources.get(&name) {
                    lines.insert(name, source.describe());
                } else if !self.views.contains_key(&name)
                    && let Some(source) = stored(&name)?
                {
                    lines.insert(name, source.describe());
                } else if let Some(own) = self.definitions.get(&name)
                    && lines.insert(name, own.join(" ")).is_none()
                {
                    pending.push(own.clone());
                }
            }
        }
        Ok(lines
            .iter()
            .map(|(name, line)| format!("{name}: {line}\n"))
            .chain([statement.job_words().join(" ")])
            .collect())
    }

    /// Every word of a statement and of the definitions that it may use, folded.
    pub(crate) fn names_in(&self, statement: &Statement) -> std::collections::BTreeSet<String> {
        let mut all = std::collections::BTreeSet::new();
        let mut pending = statement.words.to_vec();
        while let Some(name) =
            pending.pop().map(|own| fold_name(&own.trim_matches('"').replace("\"\"", "\"")))
        {
            if all.insert(name.clone()) {
                let own = [name.clone(), key(Object::Function, &name)]
                    .into_iter()
                    .filter_map(|own| self.recipes.get(&own));
                pending.extend(
                    own.flat_map(|own| crate::pieces(own).unwrap_or_default())
                        .flat_map(|own| own.words),
                );
                pending.extend(
                    self.definitions.get(&name).into_iter().flat_map(|own| own.iter().cloned()),
                );
            }
        }
        all
    }

    pub(crate) fn has_relation(&self, folded: &str) -> bool {
        self.views.contains_key(folded)
            || self.sources.contains_key(folded)
            || self.stored.as_ref().is_some_and(|own| own.entry(Object::Table, folded).is_some())
    }

    pub(crate) fn has_function(&self, folded: &str) -> bool {
        self.macros.contains_key(folded) || self.foreign.contains_key(folded)
    }
}

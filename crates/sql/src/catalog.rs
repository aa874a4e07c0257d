//! The catalog: the views, sources and functions that a session has created, by case-folded name.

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

/// A session's definitions, and the database, transaction and cluster that it uses.
#[derive(Clone, Default)]
pub struct Catalog {
    /// A view is planned afresh at each use, so it sees its files as they then are.
    pub(crate) views: BTreeMap<String, Arc<View>>,
    /// No source has the name of a view, and no foreign function that of a macro.
    pub(crate) sources: BTreeMap<String, Arc<Source>>,
    pub(crate) macros: BTreeMap<String, Arc<Macro>>,
    pub(crate) foreign: BTreeMap<String, Arc<Foreign>>,
    /// Compiled Rhai scripts. Each is called by a macro, which has the name that the user gave.
    pub(crate) scripts: BTreeMap<String, Arc<ScalarUDF>>,
    /// The words of the statement that made each view and function.
    definitions: BTreeMap<String, Arc<[String]>>,

    /// The SQL that defined each of the session's own views and functions.
    pub(crate) recipes: BTreeMap<String, Arc<str>>,

    /// The cluster that runs the session's queries and its tables' tasks. With none, they run
    /// locally.
    pub cluster: Option<Arc<dyn thence_exchange::Cluster>>,
    pub database: Option<Arc<Database>>,
    /// Whether the session keeps its definitions to itself, even with a database.
    pub is_private: bool,
    pub(crate) skips_indexes: bool,
    /// The database's definitions, once the catalog has been [resolved](Self::resolved).
    pub(crate) stored: Option<Arc<Stored>>,
    /// The [sequence](thence_store::Catalog::sequence) of those definitions.
    pub(crate) sequence: u64,
    /// Keeps the tables in those definitions from being deleted.
    pub(crate) lease: Option<Arc<Lease>>,
    /// The session's latest transaction, which may have ended. Copies of the catalog share it.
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

/// Returns a definition's key in `recipes`. A function's key ends in `(`, since a function and a
/// view may have the same name.
fn key(object: Object, folded: &str) -> String {
    if object == Object::Function { format!("{folded}(") } else { folded.to_owned() }
}

/// Adding a definition replaces anything of its kind that has the same name.
impl Catalog {
    /// Makes a catalog that sees a database, and stores no definition in it.
    pub fn private(database: Option<Arc<Database>>) -> Self {
        Self { database, is_private: true, ..Self::default() }
    }

    /// Makes a catalog that sees the database as this one does, with none of the session's own
    /// definitions.
    pub fn shared(&self) -> Self {
        Self { transaction: self.transaction.clone(), ..Self::private(self.database.clone()) }
    }

    /// Returns the database's current definitions, with those of any open transaction, and their
    /// sequence number.
    pub fn definitions_now(&self) -> Result<(Arc<Stored>, u64)> {
        let database = self.database()?;
        let (stored, sequence) = database.stored_and_sequence()?;
        match self.transaction() {
            Some(transaction) => Ok((transaction.overlay(stored, database)?, sequence)),
            None => Ok((stored, sequence)),
        }
    }

    /// Whether the session or its database defines this name. Tables, views and sources share one
    /// namespace.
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

    /// Returns a copy with the database's current definitions added. The session's own take
    /// precedence.
    pub(crate) fn resolved(&self) -> Result<Self> {
        let mut all = self.clone();
        let Some(database) = &self.database else { return Ok(all) };
        let lease = database.store.lease();
        let (stored, sequence) = self.definitions_now()?;
        let Self { views, macros, scripts, definitions, .. } = &stored.catalog;
        all.views.extend(
            views
                .iter()
                .filter(|entry| !self.has_relation(entry.0))
                .map(|(name, view)| (name.clone(), view.clone())),
        );
        all.macros.extend(
            macros
                .iter()
                .filter(|entry| !self.has_function(entry.0))
                .map(|(name, definition)| (name.clone(), definition.clone())),
        );
        all.scripts = scripts.clone().into_iter().chain(all.scripts).collect();
        all.definitions = definitions.clone().into_iter().chain(all.definitions).collect();
        Ok(Self { stored: Some(stored), sequence, lease, ..all })
    }

    /// Returns the case-folded names of the tables, views and sources.
    pub(crate) fn relations(&self) -> impl Iterator<Item = &str> {
        let stored = self
            .stored
            .iter()
            .flat_map(|stored| stored.entries.0.keys())
            .filter_map(|key| key.strip_prefix(&Object::Table.key("")));
        self.views.keys().chain(self.sources.keys()).map(String::as_str).chain(stored)
    }

    /// Drops one of the session's own definitions, and returns whether it was there.
    pub(crate) fn remove(&mut self, object: Object, folded: &str) -> bool {
        let was_there = match object {
            Object::View => self.views.remove(folded).is_some(),
            Object::Source => self.sources.remove(folded).is_some(),
            Object::Function => {
                self.scripts.remove(&functions::script_name(folded));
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

    /// Adds a statement's query as a view called `name`.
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
        if functions::names().any(|built_in| built_in == function.name) {
            return Err(query_error(format!("{} is a built-in function", function.name))
                .help("choose another name"));
        }
        self.macros.remove(&function.name);
        self.foreign.insert(function.name.clone(), Arc::new(function));
        Ok(())
    }

    /// Records the statement that defined `name`. An earlier record is kept unless `replaces` is
    /// set.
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
            // OR REPLACE is left out, so that repeating a definition with it does not change the
            // identity of the jobs that use the definition.
            let is_plain =
                |word: &&String| head[0] != "create" || !["or", "replace"].contains(&word.as_str());
            self.definitions.insert(
                fold_name(name),
                head.iter().filter(is_plain).chain(rest).cloned().collect(),
            );
        }
    }

    /// Describes a statement and every definition that it uses. Spacing, comments, and how a broker
    /// is reached are left out. A checkpoint holds a hash of this, so it must not change from one
    /// release to the next.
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
                } else if let Some(definition) = self.definitions.get(&name)
                    && lines.insert(name, definition.join(" ")).is_none()
                {
                    pending.push(definition.clone());
                }
            }
        }
        Ok(lines
            .iter()
            .map(|(name, line)| format!("{name}: {line}\n"))
            .chain([statement.job_words().join(" ")])
            .collect())
    }

    /// Returns every word of a statement and of the definitions that it may use, case-folded.
    pub(crate) fn names_in(&self, statement: &Statement) -> std::collections::BTreeSet<String> {
        let mut all = std::collections::BTreeSet::new();
        let mut pending = statement.words.to_vec();
        while let Some(name) =
            pending.pop().map(|word| fold_name(&word.trim_matches('"').replace("\"\"", "\"")))
        {
            if all.insert(name.clone()) {
                let recipes = [name.clone(), key(Object::Function, &name)]
                    .into_iter()
                    .filter_map(|recipe_key| self.recipes.get(&recipe_key));
                pending.extend(
                    recipes
                        .flat_map(|sql| crate::pieces(sql).unwrap_or_default())
                        .flat_map(|piece| piece.words),
                );
                pending.extend(
                    self.definitions.get(&name).into_iter().flat_map(|words| words.iter().cloned()),
                );
            }
        }
        all
    }

    pub(crate) fn has_relation(&self, folded: &str) -> bool {
        self.views.contains_key(folded)
            || self.sources.contains_key(folded)
            || self
                .stored
                .as_ref()
                .is_some_and(|stored| stored.entry(Object::Table, folded).is_some())
    }

    pub(crate) fn has_function(&self, folded: &str) -> bool {
        self.macros.contains_key(folded) || self.foreign.contains_key(folded)
    }
}

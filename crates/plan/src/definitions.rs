//! The views, sources and functions that a statement can name: a session's own, and a database's.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};

use datafusion_expr::ScalarUDF;
use sqlparser::ast::{Ident, Query};
use thence_error::{Error, ErrorCode, ErrorKind, Result, query_error};
use thence_files::input::fold_name;
use thence_functions::Foreign;
use thence_parser::{Command, Macro, Point, Statement, Text, did_you_mean};
use thence_store::{Entries, Entry, Object};

use crate::shape::Shape;
use crate::source::Source;

/// Views, sources and functions, by case-folded name.
#[derive(Clone, Default)]
pub struct Definitions {
    /// A view is planned afresh at each use, so it sees its files as they then are.
    pub views: BTreeMap<String, Arc<View>>,
    /// No source has the name of a view, and no foreign function that of a macro.
    pub sources: BTreeMap<String, Arc<Source>>,
    pub macros: BTreeMap<String, Arc<Macro>>,
    pub foreign: BTreeMap<String, Arc<Foreign>>,
    /// Compiled Rhai scripts. Each is called by a macro, which has the name that the user gave.
    pub scripts: BTreeMap<String, Arc<ScalarUDF>>,
    /// The words of the statement that made each view and function.
    words: BTreeMap<String, Arc<[String]>>,

    /// The SQL that defined each of the session's own views and functions.
    pub recipes: BTreeMap<String, Arc<str>>,

    /// Whether `SET` has turned the use of indexes off.
    pub skips_indexes: bool,
    /// The database's definitions, once they have been [added](Self::with_stored).
    pub stored: Option<Arc<Stored>>,
}

#[derive(Clone, Debug)]
pub struct View {
    pub columns: Vec<Ident>,
    pub query: Query,
    pub text: Arc<Text>,
}

/// Returns a definition's key in `recipes`. A function's key ends in `(`, since a function and a
/// view may have the same name.
fn key(object: Object, folded: &str) -> String {
    if object == Object::Function { format!("{folded}(") } else { folded.to_owned() }
}

/// Adding a definition replaces anything of its kind that has the same name.
impl Definitions {
    /// Returns a copy with a database's definitions added. The session's own take precedence.
    pub fn with_stored(&self, stored: Arc<Stored>) -> Self {
        let mut all = self.clone();
        let Self { views, macros, scripts, words, .. } = &stored.definitions;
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
        all.words = words.clone().into_iter().chain(all.words).collect();
        Self { stored: Some(stored), ..all }
    }

    /// Returns the case-folded names of the tables, views and sources.
    pub fn relations(&self) -> impl Iterator<Item = &str> {
        let stored = self
            .stored
            .iter()
            .flat_map(|stored| stored.entries.0.keys())
            .filter_map(|key| key.strip_prefix(&Object::Table.key("")));
        self.views.keys().chain(self.sources.keys()).map(String::as_str).chain(stored)
    }

    /// Drops one of the session's own definitions, and returns whether it was there.
    pub fn remove(&mut self, object: Object, folded: &str) -> bool {
        let was_there = match object {
            Object::View => self.views.remove(folded).is_some(),
            Object::Source => self.sources.remove(folded).is_some(),
            Object::Function => {
                self.scripts.remove(&thence_functions::script_name(folded));
                self.macros.remove(folded).is_some() || self.foreign.remove(folded).is_some()
            }
            Object::Table | Object::Pipeline => false,
        };
        self.words.retain(|name, _| !was_there || name != folded);
        self.recipes.retain(|name, _| !was_there || name != &key(object, folded));
        was_there
    }

    pub fn add_source(&mut self, source: Source) {
        self.views.remove(&fold_name(&source.name));
        self.recipes.remove(&fold_name(&source.name));
        self.sources.insert(fold_name(&source.name), Arc::new(source));
    }

    pub fn add_view(&mut self, name: &str, view: View) {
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
        if thence_functions::names().any(|built_in| built_in == function.name) {
            return Err(query_error(format!("{} is a built-in function", function.name))
                .help("choose another name"));
        }
        self.macros.remove(&function.name);
        self.foreign.insert(function.name.clone(), Arc::new(function));
        Ok(())
    }

    /// Records the statement that defined `name`. An earlier record is kept unless `replaces` is
    /// set.
    pub fn remember(&mut self, name: &str, statement: &Statement, replaces: bool) {
        if replaces || !self.words.contains_key(&fold_name(name)) {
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
            self.words.insert(
                fold_name(name),
                head.iter().filter(is_plain).chain(rest).cloned().collect(),
            );
        }
    }

    /// Describes a statement and every definition that it uses. Spacing, comments, and how a broker
    /// is reached are left out. A checkpoint holds a hash of this, so it must not change from one
    /// release to the next.
    pub fn describe(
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
                } else if let Some(definition) = self.words.get(&name)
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
    pub fn names_in(&self, statement: &Statement) -> std::collections::BTreeSet<String> {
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
                        .flat_map(|sql| thence_parser::pieces(sql).unwrap_or_default())
                        .flat_map(|piece| piece.words),
                );
                pending.extend(
                    self.words.get(&name).into_iter().flat_map(|words| words.iter().cloned()),
                );
            }
        }
        all
    }

    pub fn has_relation(&self, folded: &str) -> bool {
        self.views.contains_key(folded)
            || self.sources.contains_key(folded)
            || self
                .stored
                .as_ref()
                .is_some_and(|stored| stored.entry(Object::Table, folded).is_some())
    }

    pub fn has_function(&self, folded: &str) -> bool {
        self.macros.contains_key(folded) || self.foreign.contains_key(folded)
    }
}

/// The database's stored definitions at one moment, parsed.
pub struct Stored {
    pub entries: Arc<Entries>,
    /// The stored views and functions.
    pub definitions: Definitions,
    /// The statement of each object but the tables, by catalog key. A source is opened only when a
    /// query names it.
    pub statements: BTreeMap<String, Arc<Statement>>,
    /// Why each statement with a password could not be read, by catalog key.
    pub unreadable: BTreeMap<String, Error>,
    /// A cache of each table's bound definition, by folder.
    pub shapes: Mutex<BTreeMap<String, Arc<Shape>>>,
}

impl Stored {
    /// Returns the entry with this name. Tables, views and sources share names, so it may be
    /// another kind of object.
    pub fn entry(&self, object: Object, name: &str) -> Option<&Entry> {
        self.entries.0.get(&object.key(&fold_name(name)))
    }

    pub fn statement(&self, object: Object, name: &str) -> Option<&Arc<Statement>> {
        self.statements.get(&object.key(&fold_name(name)))
    }

    /// Fails if the definition is in a file that this user cannot read.
    pub fn check_readable(&self, object: Object, name: &str) -> Result<()> {
        self.unreadable.get(&object.key(&fold_name(name))).cloned().map_or(Ok(()), Err)
    }

    /// The folder of the table that has this name.
    pub fn folder_of(&self, name: &Ident) -> Result<&str> {
        match self.entry(Object::Table, &name.value) {
            Some(Entry { object: Object::Table, folder, .. }) => Ok(folder.as_str()),
            Some(other) => {
                Err(query_error(format!("{name} is a {}, and not a table", other.object.name()))
                    .help("CREATE TABLE … AS SELECT copies its rows into one"))
            }
            None => {
                let near = did_you_mean(
                    &fold_name(&name.value),
                    self.entries.all(Object::Table).map(|table| &*table.name),
                );
                Err(Error::new(ErrorKind::Column, format!("there is no table {name}"))
                    .coded(ErrorCode::UndefinedTable)
                    .help(near.unwrap_or("CREATE TABLE makes one".to_owned())))
            }
        }
        .point(name.span)
    }
}

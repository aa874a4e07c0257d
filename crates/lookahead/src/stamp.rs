//! Identifies the result's time column, and the columns that are allowed to look ahead.

use datafusion_common::DFSchema;
use thence_error::{Error, ErrorKind, Result, Setting, message};
use thence_files::input::{find_column, fold_name};
use thence_functions::types;
use thence_plan::logical::Lineage;
use thence_plan::source::TimeDomain;

/// The options that `check` and `audit` share.
#[derive(Clone, Debug, Default)]
pub struct Question {
    /// The column that says when each result row is known. The default is the known column of the
    /// leftmost source.
    pub time: Option<String>,
    /// Columns that look ahead on purpose.
    pub allowed: Vec<String>,
}

/// The result's time column.
#[derive(Clone)]
pub(crate) struct ResultTime {
    /// The column's index in the result.
    pub index: usize,
    pub name: String,
    pub clock: TimeDomain,
}

impl ResultTime {
    /// Names this column in an error about a source whose times cannot be compared with it.
    pub fn locate_error(&self, mut error: Error) -> Error {
        error.message =
            message!("the result's time is {}, and {}", format!("{:?}", self.name), error.message);
        error
    }
}

impl Question {
    /// Fails if an allowed name is not a column of any result. A mistyped name allows nothing, and
    /// should not look as if it did.
    pub fn check_allowed<'j>(&self, results: impl IntoIterator<Item = &'j [String]>) -> Result<()> {
        let mut columns = Vec::new();
        for result in results {
            // A job that was not run has no columns to show.
            if result.is_empty() {
                return Ok(());
            }
            columns.extend(result.iter().map(String::as_str));
        }
        let is_absent =
            |name: &&String| !columns.iter().any(|column| fold_name(column) == fold_name(name));
        let Some(name) = self.allowed.iter().find(is_absent) else { return Ok(()) };
        let message = message!(
            "{} names {}, which is not a column of the result",
            Setting::Allow,
            format!("{name:?}")
        );
        Err(Error { message, ..find_column(&columns, name).expect_err("it is absent") })
    }

    pub(crate) fn allows(&self, column: &str) -> bool {
        self.allowed.iter().any(|name| fold_name(name) == fold_name(column))
    }

    /// Finds the result's time column. Returns `None` if no time is named, and the default column
    /// does not reach the result.
    pub(crate) fn stamp(&self, schema: &DFSchema, lineage: &Lineage) -> Result<Option<ResultTime>> {
        let names: Vec<&str> = schema.fields().iter().map(|field| field.name().as_str()).collect();
        let in_result = |mut error: Error| {
            error.message += " in the result";
            error
        };
        let named = self.time.as_deref().map(|name| find_column(&names, name).map_err(in_result));
        let Some(index) = named.transpose()?.or(lineage.time()) else { return Ok(None) };
        let name = names[index].to_owned();
        let data_type = schema.field(index).data_type().clone();
        if !types::is_calendar(&data_type) && !data_type.is_numeric() && !data_type.is_null() {
            let message = format!("the result's time {name:?} is {}", types::name(&data_type));
            return Err(Error::new(ErrorKind::Usage, message).help(message!(
                "give {} a column of dates, timestamps or numbers",
                Setting::Time
            )));
        } else if self.allows(&name) {
            return Err(Error::new(
                ErrorKind::Usage,
                format!("{name:?} is the result's time, so it cannot look ahead"),
            )
            .help(message!("leave it out of {}", Setting::Allow)));
        }
        let source = lineage.declared(lineage.known_of(index).unwrap_or(0));
        Ok(Some(ResultTime {
            index,
            name,
            clock: TimeDomain::new(data_type, source.and_then(|declared| declared.zone)),
        }))
    }
}

/// The error for a result that has no [`ResultTime`].
pub(crate) fn ask(lineage: &Lineage) -> Error {
    let reason = match lineage.declared(0) {
        Some(declared) => {
            format!("{}.{} does not reach the result", lineage.sources[0].name, declared.known)
        }
        None => "no source has a known time".to_owned(),
    };
    Error::new(ErrorKind::Usage, format!("it is not clear when each row is known, since {reason}"))
        .help(message!(
            "name the result's column of known times with {}",
            Setting::Time.taking("COL")
        ))
}

//! Deciding how each pair of key columns is compared, or that it cannot be.

use arrow::datatypes::DataType;
use thence_error::{Error, ErrorKind, Result, Setting, message};
use thence_files::input::{Survey, Typing};
use thence_files::text::{Kind, quote};
use thence_kernels::Zone;

use super::keys::{KeyColumn, KeyReader};
use crate::times::Forms;

/// What one side's survey shows about a key column.
struct SurveyedKey<'a> {
    survey: &'a Survey<'a>,
    column: usize,
    kind: Kind,
    forms: Forms,
    /// Whether every value is a whole number that fits in 64 bits.
    is_integer: bool,
}

impl<'a> SurveyedKey<'a> {
    fn new(survey: &'a Survey<'a>, column: usize) -> Result<Self> {
        let data_type = &survey.table().columns()[column].data_type;
        let mut this =
            Self { survey, column, kind: Kind::Text, forms: Forms::default(), is_integer: false };
        match data_type {
            DataType::Utf8 | DataType::LargeUtf8 => {
                let times = survey.profile(column).times;
                let numbers = survey.numbers(column);
                this.kind = survey.kind(column);
                this.is_integer =
                    numbers.decimals == 0 && !numbers.beyond_i64 && !numbers.unbounded;
                let dates = times.dates + times.periods + numbers.compact_dates > 0;
                this.forms =
                    Forms { dates, locals: times.locals > 0, instants: times.instants > 0 };
            }
            DataType::Null => (this.kind, this.is_integer) = (Kind::Empty, true),
            DataType::Boolean => this.kind = Kind::Bool,
            DataType::Date32 => (this.kind, this.forms.dates) = (Kind::Time, true),
            DataType::Timestamp(_, Some(_)) => {
                (this.kind, this.forms.instants) = (Kind::Time, true)
            }
            DataType::Timestamp(_, None) => (this.kind, this.forms.locals) = (Kind::Time, true),
            number if number.is_numeric() => {
                this.kind = Kind::Number;
                this.is_integer = number.is_integer() && *number != DataType::UInt64;
            }
            nested if nested.is_nested() => {
                let error = this.error("a column of lists or structs cannot be a key".into());
                return Err(error.help("join on a column of text, numbers or times"));
            }
            _ => {}
        }
        Ok(this)
    }

    /// Whether a column of another kind has any value of `kind`, which might then match.
    fn has_some(&self, kind: Kind) -> bool {
        let profile = self.survey.profile(self.column);
        let numbers = self.survey.numbers(self.column);
        match (self.kind, kind) {
            // A column of nulls is text only for want of a better type.
            (Kind::Text, _) if self.is_text() && profile.values + profile.missing_words == 0 => {
                true
            }
            (Kind::Text, Kind::Number) => numbers.count > 0,
            (Kind::Text, Kind::Time) => profile.times.count() + numbers.compact_dates > 0,
            (Kind::Text, Kind::Bool) => profile.bools > 0,
            // Such numbers must all be dates like 20240131, which reading them checks.
            (Kind::Number, Kind::Time) => {
                self.is_integer && (!self.is_text() || numbers.compact_dates > 0)
            }
            _ => false,
        }
    }

    fn is_text(&self) -> bool {
        self.survey.table().columns()[self.column].is_text()
    }

    fn is_typed_by_hand(&self) -> bool {
        self.survey.table().columns()[self.column].typing != Typing::Declared
    }

    fn describe(&self) -> String {
        let table = self.survey.table();
        format!("{} in {}", quote(table.columns()[self.column].name()), table.name())
    }

    fn error(&self, message: String) -> Error {
        let table = self.survey.table();
        Error::new(ErrorKind::Type, message)
            .in_file(table.name())
            .in_column(table.columns()[self.column].name())
    }
}

/// Returns the readers of the left keys and of the right keys.
pub(super) fn readers(
    keys: &[[usize; 2]],
    surveys: &[Survey<'_>; 2],
    zone: Option<Zone>,
) -> Result<[KeyReader; 2]> {
    let mut readers = [KeyReader::default(), KeyReader::default()];
    for key in keys {
        let sides =
            [SurveyedKey::new(&surveys[0], key[0])?, SurveyedKey::new(&surveys[1], key[1])?];
        let kind = common_kind(&sides)?;
        let zoned = sides.iter().find(|side| side.forms.instants);
        let zoneless = sides.iter().find(|side| side.forms.dates || side.forms.locals);
        if let (Kind::Time, Some(zoned), Some(zoneless), None) = (kind, zoned, zoneless, zone) {
            let with = zoned.describe();
            let without = zoneless.describe();
            let error = zoneless
                .error(format!("the keys of {with} have a zone, but those of {without} have none"));
            return Err(error.help(message!(
                "name the zone of those that have none with {}",
                Setting::Timezone
            )));
        }
        let is_integer = keys.len() == 1
            && kind == Kind::Number
            && sides.iter().all(|side| side.is_integer && side.kind != Kind::Text);
        for (reader, side) in readers.iter_mut().zip(&sides) {
            reader.is_integer = is_integer;
            reader.columns.push(KeyColumn {
                column: side.column,
                kind,
                or_text: side.kind == Kind::Text,
                tidies: sides.iter().any(SurveyedKey::is_typed_by_hand),
                forms: side.forms,
                spelling: side.survey.spelling(side.column),
                zone,
            });
        }
    }
    Ok(readers)
}

fn common_kind([left, right]: &[SurveyedKey<'_>; 2]) -> Result<Kind> {
    match (left.kind, right.kind) {
        (Kind::Empty, Kind::Empty) => Ok(Kind::Text),
        (kind, Kind::Empty) | (Kind::Empty, kind) => Ok(kind),
        (kind, other) if kind == other || right.has_some(kind) => Ok(kind),
        (_, kind) if left.has_some(kind) => Ok(kind),
        _ => {
            let holds = |side: &SurveyedKey<'_>| {
                let what = match side.kind {
                    Kind::Bool => "true or false",
                    Kind::Number => "numbers",
                    Kind::Time => "times",
                    Kind::Empty | Kind::Text => "text",
                };
                format!("{} holds {what}", side.describe())
            };
            let message =
                format!("the keys cannot be compared: {}, but {}", holds(left), holds(right));
            Err(right.error(message).help(message!(
                "check {}, and that neither side lost leading zeros; \
                 to compare a CSV column as it is typed, name it with {}",
                Setting::By,
                Setting::Text
            )))
        }
    }
}

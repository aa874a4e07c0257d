//! Locates errors in a query's text, and words their advice for someone who writes SQL.

use sqlparser::tokenizer::Span;
use thence_error::{Error, Excerpt, Mention, Setting, SettingValue};

/// Gives an error a location in the query's text.
pub trait Point {
    /// Points the error at `span`, unless code closer to the fault has located it already.
    fn point(self, span: Span) -> Self;
}

impl Point for Error {
    fn point(mut self, Span { start, end }: Span) -> Self {
        if start.line > 0 && self.place.excerpt.is_none() && self.place.file.is_none() {
            let end = if end.line == start.line { end.column as usize } else { usize::MAX };
            let characters = start.column as usize..end;
            self.place.excerpt =
                Some(Excerpt { line: start.line, characters, text: String::new() });
        }
        self
    }
}

impl<T> Point for Result<T, Error> {
    fn point(self, span: Span) -> Self {
        self.map_err(|error| error.point(span))
    }
}

/// Spells a setting for someone who writes SQL, if SQL has its own way to give it.
pub fn in_sql_words(Mention { setting, value }: &Mention) -> Option<String> {
    let argument = |value: &str| format!("read_csv(…, {setting} => {value})");
    Some(match setting {
        Setting::Epoch => "from_epoch_seconds or its kin".to_owned(),
        Setting::MaxAge => "MAX AGE".to_owned(),
        Setting::Select => "EXCLUDE".to_owned(),
        Setting::Within => "WITHIN".to_owned(),
        Setting::PadRows => argument("true"),
        Setting::DateOrder
        | Setting::Decimal
        | Setting::Encoding
        | Setting::Separator
        | Setting::Sheet
        | Setting::SkipRows
        | Setting::Text => match value {
            SettingValue::Exactly(value) | SettingValue::OnRight(value) => {
                argument(&format!("'{value}'"))
            }
            _ => argument("…"),
        },
        _ => return None,
    })
}

/// Suggests the name that is most like `wanted`, if any is close enough.
pub fn did_you_mean<'a>(wanted: &str, names: impl Iterator<Item = &'a str>) -> Option<String> {
    let likeness = |name: &'a str| (strsim::jaro_winkler(&name.to_lowercase(), wanted), name);
    let nearest = names.map(likeness).max_by(|a, b| a.0.total_cmp(&b.0).then(b.1.cmp(a.1)))?;
    (nearest.0 > 0.8).then(|| format!("did you mean {}?", nearest.1))
}

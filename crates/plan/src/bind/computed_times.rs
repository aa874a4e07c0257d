//! The known time and the event of a source, where they are declared as expressions.

use sqlparser::ast;
use thence_files::input::fold_name;
use thence_parser::terms;

use crate::file_table::distinct_names;
use crate::source::Declared;

/// Returns the name of the column that `expr` casts, if that is all it does.
fn cast_column(expr: &ast::Expr) -> Option<&str> {
    match expr {
        ast::Expr::Cast { expr, .. } if let ast::Expr::Identifier(name) = &**expr => {
            Some(&name.value)
        }
        _ => None,
    }
}

/// Turns the known time and the event into columns, where they are expressions. A cast
/// replaces its column. Any other is added, and named `known` or `event` unless `taken` has that.
pub(super) fn computed_times(declared: &mut Declared, taken: &[String]) -> Vec<(String, String)> {
    let roles = [("known", Some(&mut declared.known)), ("event", declared.event.as_mut())];
    let computed = |(role, text): (&str, Option<&mut String>)| {
        let text =
            text.filter(|text| !taken.iter().any(|name| fold_name(name) == fold_name(text)))?;
        let expr =
            terms::stored(text).ok().filter(|expr| !matches!(expr, ast::Expr::Identifier(_)))?;
        let added = || distinct_names(taken.iter().map(String::as_str).chain([role])).pop();
        let name = cast_column(&expr).map(str::to_owned).or_else(added)?;
        Some((name.clone(), std::mem::replace(text, name)))
    };
    roles.into_iter().filter_map(computed).collect()
}

//! Rewrites DuckDB's expressions into forms that DataFusion plans correctly.

use sqlparser::ast;
use sqlparser::ast::{
    AccessExpr, BinaryOperator, CastFormat, CastKind, Expr, FunctionArguments, Interval, Query,
    Select, SelectItem, SetExpr, Spanned, Value, WindowType,
};
use thence_error::{Result, query_error};
use thence_kernels::Number;
use thence_parser::{Point, is_bytewise, terms};

/// Wraps a query as `SELECT item FROM (query)`, under an alias that no column outside it has.
fn around(query: &mut Query, item: Option<Expr>) {
    let inner = std::mem::replace(query, terms::query(SetExpr::Select(terms::star().into())));
    let relation = terms::derived(inner, Some(ast::Ident::with_quote('"', "inner query")));
    let from = vec![ast::TableWithJoins { relation, joins: Vec::new() }];
    let projection =
        item.map_or(terms::star().projection, |item| vec![SelectItem::UnnamedExpr(item)]);
    *query.body = SetExpr::Select(Select { projection, from, ..terms::star() }.into());
}

/// Rewrites `EXISTS` as a comparison of `count(*)`, since DataFusion plans it only in `WHERE`.
pub(super) fn count_in_place_of_exists(expr: &mut Expr) {
    if let Expr::Exists { subquery, negated } = expr {
        around(subquery, Some(terms::expr("count(*)")));
        let op = if *negated { BinaryOperator::Eq } else { BinaryOperator::Gt };
        let left = Expr::Subquery(subquery.clone()).into();
        *expr = Expr::BinaryOp { left, op, right: terms::expr("0").into() };
    }
}

/// Applies the rewrites that must come before the names inside `expr` are resolved.
pub(super) fn before_names(expr: &mut Expr) {
    match expr {
        // DataFusion would take the outer `t.n` for the inner in `n > ALL (SELECT n FROM t)`.
        Expr::AnyOp { right, .. } | Expr::AllOp { right, .. } => {
            if let Expr::Subquery(query) = &mut **right {
                around(query, None);
            }
        }
        Expr::Collate { expr: text, collation } if is_bytewise(collation) => {
            *expr = Expr::Nested(text.clone());
        }
        // In `t.c[1].x`, `t.c` is one name, and `.x` is a subscript and no column.
        Expr::CompoundFieldAccess { root, access_chain: chain } => {
            while let Some(AccessExpr::Dot(Expr::Identifier(next))) = chain.first() {
                match &mut **root {
                    Expr::Identifier(first) => {
                        **root = Expr::CompoundIdentifier(vec![first.clone(), next.clone()])
                    }
                    Expr::CompoundIdentifier(parts) => parts.push(next.clone()),
                    _ => break,
                }
                chain.remove(0);
            }
            for access in chain {
                if let AccessExpr::Subscript(ast::Subscript::Slice {
                    lower_bound,
                    upper_bound,
                    stride: None,
                }) = access
                {
                    lower_bound.get_or_insert_with(|| terms::expr("1"));
                    upper_bound.get_or_insert_with(|| terms::expr("-1"));
                }
                if let AccessExpr::Dot(Expr::Identifier(field)) = access {
                    let index = Expr::value(Value::SingleQuotedString(field.value.clone()));
                    *access = AccessExpr::Subscript(ast::Subscript::Index { index });
                }
            }
        }
        Expr::Extract { field: ast::DateTimeField::Custom(part), .. } => part.quote_style = None,
        Expr::Cast { expr: value, data_type: ast::DataType::JSON, .. } => {
            *expr = terms::call(thence_functions::AS_JSON.into(), [terms::take(value)]);
        }
        Expr::Function(call) if !call.within_group.is_empty() => without_within_group(call),
        _ => {}
    }
}

/// Moves the order of `WITHIN GROUP` among the arguments, for the aggregates that take it there.
fn without_within_group(call: &mut ast::Function) {
    let FunctionArguments::List(list) = &mut call.args else { return };
    let name = call.name.to_string().to_lowercase();
    match (name.as_str(), &call.within_group[..]) {
        ("mode" | "percentile_disc", [key]) if key.options.asc != Some(false) => {
            list.args.insert(0, ast::FunctionArg::Unnamed(key.expr.clone().into()));
            let plain = name.replace("percentile", "quantile");
            call.name = vec![ast::Ident::with_span(call.name.span(), plain)].into();
        }
        ("listagg" | "string_agg" | "group_concat" | "list", keys) if list.clauses.is_empty() => {
            list.clauses.push(ast::FunctionArgumentClause::OrderBy(keys.to_vec()));
        }
        _ => return,
    }
    call.within_group.clear();
}

/// The text of a number that is written out, perhaps with a sign.
fn number_in(expr: &Expr) -> Option<String> {
    match expr {
        Expr::Value(ast::ValueWithSpan { value: Value::Number(digits, _), .. }) => {
            Some(digits.replace('_', ""))
        }
        Expr::Nested(inner) => number_in(inner),
        Expr::UnaryOp { op: ast::UnaryOperator::Minus, expr } => number_in(expr)
            .filter(|digits| !digits.starts_with('-'))
            .map(|digits| format!("-{digits}")),
        _ => None,
    }
}

/// The decimal type of a literal whose digits no BIGINT or DOUBLE would keep.
fn exact_type(digits: &str) -> Option<ast::DataType> {
    let (whole, fraction) = digits.split_once('.').unwrap_or((digits, ""));
    let precision = whole.trim_start_matches('0').len() + fraction.len();
    let is_plain = (16..=38).contains(&precision) && !digits.contains(['e', 'E']);
    let is_kept = || {
        digits.parse::<u64>().is_ok()
            || (digits.contains('.')
                && Number::parse(digits) == digits.parse::<f64>().ok().and_then(Number::from_float))
    };
    let exact = ast::ExactNumberInfo::PrecisionAndScale(precision as u64, fraction.len() as i64);
    (is_plain && !is_kept()).then_some(ast::DataType::Decimal(exact))
}

/// Applies the rewrites that come after the names inside `expr` have been resolved.
/// `resolve_call` resolves a call that a rewrite has added.
pub(super) fn after_names(
    expr: &mut Expr,
    resolve_call: impl FnOnce(&mut Expr) -> Result<()>,
) -> Result<()> {
    match expr {
        // Inside DataFusion's own list, a subquery could not see the query around it.
        Expr::Array(list) if !list.elem.is_empty() => {
            *expr = terms::call("make_array".into(), std::mem::take(&mut list.elem));
        }
        Expr::AtTimeZone { timestamp, time_zone } => {
            *expr =
                terms::call("timezone".into(), [terms::take(time_zone), terms::take(timestamp)]);
        }
        Expr::Cast { kind, expr: inner, format: format @ Some(_), data_type, .. } => {
            let Some(CastFormat::Value(pattern)) = format.take() else {
                return Err(query_error("put AT TIME ZONE after the cast").point(inner.span()));
            };
            let is_text =
                ["CHAR", "TEXT", "STRING"].iter().any(|text| data_type.to_string().contains(text));
            let name = match kind {
                _ if is_text => "strftime",
                CastKind::TryCast | CastKind::SafeCast => "try_strptime",
                _ => "strptime",
            };
            **inner = terms::call(name.into(), [terms::take(inner), Expr::Value(pattern)]);
            resolve_call(inner)?;
        }
        Expr::Cast { expr: inner, data_type, .. } => {
            let number = number_in(inner);
            let is_decimal =
                ["DEC", "NUMERIC"].iter().any(|name| data_type.to_string().starts_with(name));
            match number {
                // On its way through a float it would lose digits.
                Some(digits) if is_decimal => {
                    **inner = Expr::value(Value::SingleQuotedString(digits))
                }
                // In a file's cell this is a missing value, but here it is meant as a number.
                None if is_decimal && inner.to_string().eq_ignore_ascii_case("'nan'") => {
                    return Err(query_error("a DECIMAL cannot be NaN")
                        .help("cast it to DOUBLE")
                        .point(inner.span()));
                }
                None if matches!(**inner, Expr::Value(_)) => {}
                _ => *expr = terms::call(thence_functions::IDENTITY.into(), [terms::take(expr)]),
            }
        }
        Expr::Value(ast::ValueWithSpan { value: Value::Number(digits, _), .. }) => {
            if let Some(decimal) = exact_type(digits) {
                *expr =
                    terms::cast(Expr::value(Value::SingleQuotedString(digits.clone())), decimal);
            }
        }
        Expr::SimilarTo { negated, expr: text, pattern, escape_char: None } => {
            let join = |left, right| Expr::BinaryOp {
                left: Box::new(left),
                op: BinaryOperator::StringConcat,
                right: Box::new(right),
            };
            let pattern = Expr::Nested(Box::new(terms::take(pattern)));
            let whole = join(join(terms::expr("'^(?:'"), pattern), terms::expr("')$'"));
            let op = if *negated {
                BinaryOperator::PGRegexNotMatch
            } else {
                BinaryOperator::PGRegexMatch
            };
            *expr =
                Expr::BinaryOp { left: Box::new(terms::take(text)), op, right: Box::new(whole) };
        }
        Expr::Like { pattern, escape_char: escape @ Some(_), .. }
        | Expr::ILike { pattern, escape_char: escape @ Some(_), .. } => {
            let arguments =
                [terms::take(pattern)].into_iter().chain(escape.take().map(Expr::Value));
            **pattern = terms::call(thence_functions::LIKE_PATTERN.into(), arguments);
        }
        Expr::SimilarTo { .. } => {
            return Err(query_error("SIMILAR TO takes a regular expression, and no ESCAPE")
                .help("escape with a backslash")
                .point(expr.span()));
        }
        Expr::Interval(Interval { value, leading_field: None, .. }) => {
            if let Expr::Value(ast::ValueWithSpan {
                value: Value::SingleQuotedString(text), ..
            }) = &mut **value
            {
                *text = thence_functions::in_words(text);
            }
        }
        Expr::Interval(Interval { value, leading_field: Some(_), .. }) => {
            let text = |text: &str| Expr::value(Value::SingleQuotedString(text.to_owned()));
            match &**value {
                // A window's frame takes the count only as text.
                Expr::Value(ast::ValueWithSpan { value: Value::Number(count, _), .. }) => {
                    **value = text(count)
                }
                Expr::Value(_) => {}
                _ => {
                    let count = std::mem::replace(&mut **value, text("1"));
                    *expr = terms::call(thence_functions::TIMES.into(), [terms::take(expr), count]);
                }
            }
        }
        _ => {}
    }
    Ok(())
}

/// Rewrites a call of the aggregate `name` that needs another form with `OVER`. Returns whether it
/// was one.
pub(super) fn over_window(name: &str, call: &mut ast::Function) -> bool {
    let (Some(WindowType::WindowSpec(window)), FunctionArguments::List(list)) =
        (&mut call.over, &mut call.args)
    else {
        return false;
    };
    let renamed = match (name, list.args.len()) {
        ("arg_min" | "min_by", 2) => thence_functions::ARG_MIN,
        ("arg_max" | "max_by", 2) => thence_functions::ARG_MAX,
        ("ewma" | "ewm_std", 2) => {
            let time = window.order_by.first().map(|key| key.expr.clone());
            list.args.extend(time.map(|time| ast::FunctionArg::Unnamed(time.into())));
            // Each row is a step, even among rows that tie.
            window.window_frame.get_or_insert(ast::WindowFrame {
                units: ast::WindowFrameUnits::Rows,
                start_bound: ast::WindowFrameBound::Preceding(None),
                end_bound: None,
            });
            name
        }
        _ => return false,
    };
    call.name = vec![ast::Ident::with_span(call.name.span(), renamed)].into();
    true
}

/// Rewrites the calls that are another function's under a name of DuckDB's, or with their
/// arguments in another order.
pub(super) fn respelled_call(name: &str, call: &ast::Function) -> Option<Expr> {
    let FunctionArguments::List(list) = &call.args else { return None };
    let arguments: Vec<&Expr> = list.args.iter().map(terms::plain).collect::<Option<_>>()?;
    let is_format =
        |argument: &Expr| matches!(argument, Expr::Value(value) if value.to_string().contains('%'));
    let (name, arguments) = match (name, &arguments[..]) {
        _ if call.over.is_some() || call.filter.is_some() => return None,
        ("list_value", _) => ("make_array", arguments),
        ("strftime", &[format, time]) if is_format(format) => ("strftime", vec![time, format]),
        _ => return None,
    };
    Some(terms::call(ast::Ident::with_span(call.name.span(), name), arguments.into_iter().cloned()))
}

/// Returns the function and the arguments that a call stands for, if it is `struct_pack(a := x)` or
/// asks for a list of quantiles.
pub(super) fn in_parts(name: &str, call: &ast::Function) -> Option<(&'static str, Vec<Expr>)> {
    let FunctionArguments::List(list) = &call.args else { return None };
    if name == "struct_pack" {
        let field = |argument: &ast::FunctionArg| {
            let ast::FunctionArg::Named { name, arg: ast::FunctionArgExpr::Expr(value), .. } =
                argument
            else {
                return None;
            };
            Some([Expr::value(Value::SingleQuotedString(name.value.clone())), value.clone()])
        };
        return Some((
            "named_struct",
            list.args.iter().map(field).collect::<Option<Vec<_>>>()?.concat(),
        ));
    }
    let ("quantile" | "quantile_cont" | "quantile_disc", [values, shares]) = (name, &list.args[..])
    else {
        return None;
    };
    let (_, shares) =
        terms::as_call(terms::plain(shares)?).filter(|(name, _)| name.value == "make_array")?;
    let one = |share: &ast::FunctionArg| {
        let args = vec![values.clone(), share.clone()];
        let args = FunctionArguments::List(ast::FunctionArgumentList { args, ..list.clone() });
        Expr::Function(ast::Function { args, ..call.clone() })
    };
    Some(("make_array", shares.iter().map(one).collect()))
}

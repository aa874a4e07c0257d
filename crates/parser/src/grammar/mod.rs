//! Parses a statement's tokens. sqlparser reads the queries and expressions among them.

mod changes;
mod tables;

use std::ops::ControlFlow;

use sqlparser::ast::{Expr, Ident, Query, Select, SelectItem, SetExpr, visit_relations};
use sqlparser::keywords::Keyword;
use sqlparser::parser::{IsOptional, Parser, ParserError};
use sqlparser::tokenizer::{Token, TokenWithSpan};
use thence_error::Result;
use thence_store::Object;

use crate::options::{IfTaken, WithOptions};
use crate::statement::{Body, Command, Function};
use crate::tokens::{parser, says, syntax_error};
use crate::{marks, size, terms};

type ParseResult<T> = Result<T, ParserError>;

/// Parses the tokens of one statement.
pub(crate) fn parse_command(tokens: &[TokenWithSpan]) -> Result<Command> {
    size::check(tokens)?;
    let mut parser = parser(marks::rewrite(tokens.to_vec())?);
    let command = parse(&mut parser).and_then(|command| match parser.peek_token() {
        end if end.token == Token::EOF => Ok(command),
        other => parser.expected("the end of the statement", other),
    });
    let command = command.map_err(|error| syntax_error(error, tokens))?;
    let other = match &command {
        Command::Describe(query) => Some(&**query),
        Command::CreateSource { from, .. } if let Expr::Subquery(query) = &**from => Some(&**query),
        Command::CreateFunction { function, .. } if let Body::Table(query) = &function.body => {
            Some(&**query)
        }
        _ => None,
    };
    command.planned().or(other).map(size::check_depth).transpose()?;
    Ok(command)
}

/// Consumes these words if they come next, and returns whether it did.
fn eat(parser: &mut Parser, words: &str) -> bool {
    let next: Vec<_> = (0..words.split(' ').count()).map(|n| parser.peek_nth_token(n)).collect();
    let found = says(&next, words);
    next.iter().filter(|_| found).for_each(|_| parser.advance_token());
    found
}

/// Parses the name of a table or another stored object. Postgres's clients put its schema first.
fn object_name(parser: &mut Parser) -> ParseResult<Ident> {
    let name = parser.parse_identifier()?;
    let is_schema = crate::is_default_schema(&name.value) && parser.consume_token(&Token::Period);
    if is_schema { parser.parse_identifier() } else { Ok(name) }
}

fn parse(parser: &mut Parser) -> ParseResult<Command> {
    if let Some(command) = tables::parse(parser)? {
        Ok(command)
    } else if let Some(changes) = changes::parse(parser)? {
        Ok(Command::ChangeRows(changes.into()))
    } else if eat(parser, "DROP INDEX") {
        let if_exists = eat(parser, "IF EXISTS");
        let name = parser.parse_identifier()?;
        Ok(Command::DropIndex {
            name,
            if_exists,
            table: eat(parser, "ON").then(|| object_name(parser)).transpose()?,
        })
    } else if eat(parser, "CREATE INDEX") {
        tables::create_index(parser)
    } else if eat(parser, "SHOW TABLES") {
        Ok(Command::Query(terms::whole_query("SELECT table_name AS name FROM system.tables")))
    } else if eat(parser, "SET VARIABLE") {
        set_variable(parser)
    } else if eat(parser, "RESET VARIABLE") {
        Ok(Command::SetVariable { name: variable_name(parser)?, value: None })
    } else if eat(parser, "SET") {
        let name = dotted(parser)?;
        _ = eat(parser, "TO") || parser.consume_token(&Token::Eq);
        Ok(Command::Set(name, Some(parser.parse_expr()?.into())))
    } else if eat(parser, "RESET") {
        Ok(Command::Set(dotted(parser)?, None))
    } else if eat(parser, "PAUSE PIPELINE") {
        Ok(Command::Pause { pipeline: parser.parse_identifier()?, is_paused: true })
    } else if eat(parser, "RESUME PIPELINE") {
        Ok(Command::Pause { pipeline: parser.parse_identifier()?, is_paused: false })
    } else if eat(parser, "ALTER PIPELINE") {
        let pipeline = parser.parse_identifier()?;
        let is_paused = eat(parser, "PAUSE");
        if !is_paused && !eat(parser, "RESUME") {
            return parser.expected("PAUSE or RESUME", parser.peek_token());
        }
        Ok(Command::Pause { pipeline, is_paused })
    } else if eat(parser, "DESCRIBE") || eat(parser, "DESC") {
        Ok(Command::Describe(query_or(parser, Parser::parse_table_factor)?))
    } else if eat(parser, "EXPLAIN") {
        Ok(Command::Explain { analyze: eat(parser, "ANALYZE"), query: parser.parse_query()? })
    } else if eat(parser, "COPY") {
        copy(parser)
    } else if eat(parser, "CREATE") {
        create(parser)
    } else if eat(parser, "DROP") {
        let object = object(parser)?;
        let if_exists = eat(parser, "IF EXISTS");
        Ok(Command::Drop { object, if_exists, name: object_name(parser)? })
    } else if starts_query(parser, 0) {
        Ok(Command::Query(parser.parse_query()?))
    } else {
        parser.expected("a query, COPY, CREATE, INSERT, UPDATE, DELETE, MERGE, PURGE, ALTER, DROP, MAINTAIN, RELOAD, SET, BEGIN, DESCRIBE or EXPLAIN", parser.peek_token())
    }
}

fn variable_name(parser: &mut Parser) -> ParseResult<Ident> {
    let name = parser.parse_identifier()?;
    Ok(Ident::with_quote_and_span('"', name.span, crate::statement::variable(&name.value)))
}

fn set_variable(parser: &mut Parser) -> ParseResult<Command> {
    let name = variable_name(parser)?;
    _ = eat(parser, "TO") || parser.consume_token(&Token::Eq);
    let value = parser.parse_expr()?;
    let has_query = visit_relations(&value, |_| ControlFlow::Break(())).is_break();
    if !has_query {
        return Ok(Command::SetVariable { name, value: Some(value.into()) });
    }
    let projection = vec![SelectItem::ExprWithAlias { expr: value, alias: "value".into() }];
    let query = terms::query(SetExpr::Select(Select { projection, ..terms::star() }.into()));
    Ok(Command::CreateTempTable { name, if_taken: IfTaken::Replace, query: query.into() })
}

fn starts_query(parser: &Parser, ahead: usize) -> bool {
    let next = [parser.peek_nth_token(ahead)];
    ["SELECT", "FROM", "WITH", "VALUES", "("].iter().any(|word| says(&next, word))
}

fn query_or<'p>(
    parser: &mut Parser<'p>,
    table: impl FnOnce(&mut Parser<'p>) -> ParseResult<sqlparser::ast::TableFactor>,
) -> ParseResult<Box<Query>> {
    if starts_query(parser, 0) {
        return parser.parse_query();
    }
    Ok(Box::new(terms::query(terms::all_of(table(parser)?))))
}

fn copy(parser: &mut Parser) -> ParseResult<Command> {
    let query = query_or(parser, |parser| dotted(parser).map(terms::table))?;
    parser.expect_keyword_is(Keyword::TO)?;
    let path = parser.parse_literal_string()?;
    let mut options = Vec::new();
    if eat(parser, "WITH (") || eat(parser, "(") {
        options = parser.parse_comma_separated(|parser| {
            let name = parser.parse_identifier()?;
            let values = match parser.peek_token().token {
                Token::Comma | Token::RParen => vec!["true".into()],
                Token::LParen => {
                    parser.parse_parenthesized_column_list(IsOptional::Mandatory, false)?
                }
                _ => vec![parser.parse_identifier()?],
            };
            Ok((name, values.into_iter().map(|value| value.value).collect()))
        })?;
        parser.expect_token(&Token::RParen)?;
    }
    Ok(Command::Copy { query, path, options })
}

fn object(parser: &mut Parser) -> ParseResult<Object> {
    // A calendar is a view of its days.
    if eat(parser, "VIEW") || eat(parser, "CALENDAR") {
        Ok(Object::View)
    } else if eat(parser, "SOURCE") {
        Ok(Object::Source)
    } else if eat(parser, "FUNCTION") || eat(parser, "MACRO") {
        Ok(Object::Function)
    } else if eat(parser, "TABLE") {
        Ok(Object::Table)
    } else if eat(parser, "PIPELINE") {
        Ok(Object::Pipeline)
    } else {
        parser.expected("TABLE, INDEX, SOURCE, VIEW, FUNCTION or PIPELINE", parser.peek_token())
    }
}

fn create(parser: &mut Parser) -> ParseResult<Command> {
    let or_replace = eat(parser, "OR REPLACE");
    let is_temporary = eat(parser, "TEMP") || eat(parser, "TEMPORARY");
    let next = parser.peek_token();
    let object = object(parser)?;
    if is_temporary && object == Object::Pipeline {
        return parser
            .expected("TABLE, VIEW, SOURCE or FUNCTION, as only those can be temporary", next);
    }
    let if_taken = match eat(parser, "IF NOT EXISTS") {
        true => IfTaken::Keep,
        false if or_replace => IfTaken::Replace,
        false => IfTaken::Fail,
    };
    let name = object_name(parser)?;
    if object == Object::Table && is_temporary {
        if !eat(parser, "AS") {
            return parser
                .expected("AS and the query that fills the temporary table", parser.peek_token());
        }
        return Ok(Command::CreateTempTable { name, if_taken, query: parser.parse_query()? });
    } else if object == Object::Table {
        return tables::create(parser, name, if_taken);
    } else if object == Object::Pipeline {
        let options = options(parser)?;
        parser.expect_keywords(&[Keyword::AS, Keyword::INSERT])?;
        return Ok(Command::CreatePipeline {
            name,
            if_taken,
            options,
            insert: tables::insert(parser)?.into(),
        });
    } else if object == Object::Function {
        return Ok(Command::CreateFunction {
            name,
            if_taken,
            function: Box::new(function(parser)?),
        });
    }
    if object == Object::Source {
        let mut columns = Vec::new();
        if eat(parser, "(") {
            columns = parser.parse_comma_separated(|parser| {
                Ok((parser.parse_identifier()?, parser.parse_data_type()?))
            })?;
            parser.expect_token(&Token::RParen)?;
        }
        parser.expect_keyword_is(Keyword::FROM)?;
        let from = if parser.consume_token(&Token::LParen) {
            let query = parser.parse_query()?;
            parser.expect_token(&Token::RParen).map(|_| Expr::Subquery(query))?
        } else {
            parser.parse_prefix()?
        };
        let from = Box::new(from);
        let options = options(parser)?;
        return Ok(Command::CreateSource { name, if_taken, columns, from, options });
    }
    let columns = parser.parse_parenthesized_column_list(IsOptional::Optional, false)?;
    parser.expect_keyword_is(Keyword::AS)?;
    Ok(Command::CreateView { name, if_taken, columns, query: parser.parse_query()? })
}

/// Parses an optional `WITH (…)` list of options.
fn options(parser: &mut Parser) -> ParseResult<WithOptions> {
    if !eat(parser, "WITH (") {
        return Ok(Vec::new());
    }
    let options = parser.parse_comma_separated(option)?;
    parser.expect_token(&Token::RParen).map(|_| options)
}

fn dotted(parser: &mut Parser) -> ParseResult<Ident> {
    let mut name = parser.parse_identifier()?;
    while parser.consume_token(&Token::Period) {
        name.value = format!("{}.{}", name.value, parser.parse_identifier()?.value);
    }
    Ok(name)
}

/// Parses `name = value`. A name by itself has the value `true`.
fn option(parser: &mut Parser) -> ParseResult<(Ident, Expr)> {
    let name = dotted(parser)?;
    if matches!(parser.peek_token().token, Token::Comma | Token::RParen) {
        return Ok((name, terms::expr("true")));
    } else if !parser.consume_token(&Token::RArrow) {
        parser.expect_token(&Token::Eq)?;
    }
    Ok((name, parser.parse_expr()?))
}

fn function(parser: &mut Parser) -> ParseResult<Function> {
    parser.expect_token(&Token::LParen)?;
    let parameter = |parser: &mut Parser| {
        let name = parser.parse_identifier()?;
        let is_typed = matches!(parser.peek_token().token, Token::Word(_));
        Ok((name, is_typed.then(|| parser.parse_data_type()).transpose()?))
    };
    let parameters = parser.parse_comma_separated0(parameter, Token::RParen)?;
    parser.expect_token(&Token::RParen)?;

    if eat(parser, "AS TABLE") {
        let query = parser.parse_query()?;
        return Ok(Function { parameters, returns: None, body: Body::Table(query) });
    }

    let mut returns = None;
    let mut body = None;
    let mut is_rhai = false;
    let mut takes_nulls = false;
    loop {
        if eat(parser, "RETURNS") {
            returns = Some(parser.parse_data_type()?);
        } else if eat(parser, "LANGUAGE") {
            is_rhai = eat(parser, "rhai");
            if !is_rhai && !eat(parser, "sql") {
                return parser.expected("sql or rhai", parser.peek_token());
            }
        } else if eat(parser, "CALLED ON NULL INPUT") {
            takes_nulls = true;
        } else if body.is_none() && (eat(parser, "RETURN") || eat(parser, "AS")) {
            body = Some((parser.peek_token(), parser.parse_expr()?));
        } else {
            break;
        }
    }
    let Some((first, body)) = body else {
        return parser.expected("RETURN or AS", parser.peek_token());
    };
    let script = match &body {
        Expr::Value(value) => value.value.clone().into_string(),
        _ => None,
    };
    let body = match script {
        _ if !is_rhai => Body::Sql(Box::new(body)),
        Some(script) if returns.is_some() => Body::Rhai { script, takes_nulls },
        _ => return parser.expected("RETURNS and a type, then AS and a script in quotes", first),
    };
    Ok(Function { parameters, returns, body })
}

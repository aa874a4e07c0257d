//! The kinds of statement. sqlparser reads the queries and expressions inside them.

use sqlparser::ast::{DataType, Expr, Ident, Query};
use sqlparser::keywords::Keyword;
use sqlparser::parser::{IsOptional, Parser, ParserError};
use sqlparser::tokenizer::Token;
use thence_store::Object;

use crate::tables::{Action, Insert};
use crate::{marks, tables, terms};

pub type Options = Vec<(Ident, Expr)>;

/// A parsed statement.
///
/// `replace` says what to do if the name is taken: `Some(true)` replaces the object, `Some(false)`
/// keeps it, and `None` fails.
pub enum Command {
    Query(Box<Query>),
    Describe(Box<Query>),
    Explain {
        query: Box<Query>,
        analyze: bool,
    },
    Copy {
        query: Box<Query>,
        path: String,
        options: Vec<(Ident, String)>,
    },
    CreateView {
        name: Ident,
        replace: Option<bool>,
        columns: Vec<Ident>,
        query: Box<Query>,
    },
    CreateSource {
        name: Ident,
        replace: Option<bool>,
        columns: Vec<(Ident, DataType)>,
        from: Box<Expr>,
        options: Options,
    },
    CreateFunction {
        name: Ident,
        replace: Option<bool>,
        function: Box<Function>,
    },
    Drop {
        object: Object,
        name: Ident,
        if_exists: bool,
    },
    Table {
        name: Ident,
        action: Action,
    },
    Insert(Box<Insert>),
    DropIndex {
        name: Ident,
        table: Option<Ident>,
        if_exists: bool,
    },
    CreatePipeline {
        name: Ident,
        replace: Option<bool>,
        options: Options,
        insert: Box<Insert>,
    },
    Pause {
        pipeline: Ident,
        is_paused: bool,
    },
    /// `SET`, or with no value `RESET`.
    Set(Ident, Option<Box<Expr>>),
    Control(crate::Control),
}

/// A user-defined function, as `CREATE FUNCTION` declares it.
pub struct Function {
    pub parameters: Vec<(Ident, Option<DataType>)>,
    pub returns: Option<DataType>,
    pub body: Body,
}

pub enum Body {
    Sql(Box<Expr>),
    Rhai { script: String, takes_nulls: bool },
}

pub(super) type Parsed<T> = Result<T, ParserError>;

/// Consumes these words if they come next, and returns whether it did.
pub(super) fn eat(parser: &mut Parser, words: &str) -> bool {
    let next: Vec<_> = (0..words.split(' ').count()).map(|n| parser.peek_nth_token(n)).collect();
    let found = marks::says(&next, words);
    next.iter().filter(|_| found).for_each(|_| parser.advance_token());
    found
}

pub(super) fn parse(parser: &mut Parser) -> Parsed<Command> {
    if let Some(command) = tables::parse(parser)? {
        Ok(command)
    } else if eat(parser, "DROP INDEX") {
        let if_exists = eat(parser, "IF EXISTS");
        let name = parser.parse_identifier()?;
        Ok(Command::DropIndex {
            name,
            if_exists,
            table: eat(parser, "ON").then(|| parser.parse_identifier()).transpose()?,
        })
    } else if eat(parser, "CREATE INDEX") {
        tables::create_index(parser)
    } else if eat(parser, "SHOW TABLES") {
        Ok(Command::Query(terms::whole_query("SELECT table_name AS name FROM system.tables")))
    } else if eat(parser, "SET") {
        let name = dotted(parser)?;
        _ = eat(parser, "TO") || parser.consume_token(&Token::Eq);
        Ok(Command::Set(name, Some(parser.parse_expr()?.into())))
    } else if eat(parser, "RESET") {
        Ok(Command::Set(dotted(parser)?, None))
    } else if let Some(is_paused) = [false, true]
        .into_iter()
        .find(|&pauses| eat(parser, if pauses { "PAUSE PIPELINE" } else { "RESUME PIPELINE" }))
    {
        Ok(Command::Pause { pipeline: parser.parse_identifier()?, is_paused })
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
        Ok(Command::Drop { object, if_exists, name: parser.parse_identifier()? })
    } else if starts_query(parser, 0) {
        Ok(Command::Query(parser.parse_query()?))
    } else {
        parser.expected("a query, COPY, CREATE, INSERT, ALTER, DROP, MAINTAIN, RELOAD, SET, BEGIN, DESCRIBE or EXPLAIN", parser.peek_token())
    }
}

pub(super) fn starts_query(parser: &Parser, ahead: usize) -> bool {
    let next = [parser.peek_nth_token(ahead)];
    ["SELECT", "FROM", "WITH", "VALUES", "("].iter().any(|word| marks::says(&next, word))
}

fn query_or<'p>(
    parser: &mut Parser<'p>,
    table: impl FnOnce(&mut Parser<'p>) -> Parsed<sqlparser::ast::TableFactor>,
) -> Parsed<Box<Query>> {
    if starts_query(parser, 0) {
        return parser.parse_query();
    }
    Ok(Box::new(terms::query(terms::all_of(table(parser)?))))
}

fn copy(parser: &mut Parser) -> Parsed<Command> {
    let query = query_or(parser, |parser| dotted(parser).map(terms::table))?;
    parser.expect_keyword_is(Keyword::TO)?;
    let path = parser.parse_literal_string()?;
    let mut options = Vec::new();
    if eat(parser, "WITH (") || eat(parser, "(") {
        options = parser.parse_comma_separated(|parser| {
            let name = parser.parse_identifier()?;
            let value = match parser.peek_token().token {
                Token::Comma | Token::RParen => "true".to_owned(),
                _ => parser.parse_identifier()?.value,
            };
            Ok((name, value))
        })?;
        parser.expect_token(&Token::RParen)?;
    }
    Ok(Command::Copy { query, path, options })
}

fn object(parser: &mut Parser) -> Parsed<Object> {
    if eat(parser, "VIEW") {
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

fn create(parser: &mut Parser) -> Parsed<Command> {
    let or_replace = eat(parser, "OR REPLACE").then_some(true);
    let is_temporary = eat(parser, "TEMP") || eat(parser, "TEMPORARY");
    let next = parser.peek_token();
    let object = object(parser)?;
    if is_temporary && matches!(object, Object::Table | Object::Pipeline) {
        return parser.expected("VIEW, SOURCE or FUNCTION, as only those can be temporary", next);
    }
    let replace = eat(parser, "IF NOT EXISTS").then_some(false).or(or_replace);
    let name = parser.parse_identifier()?;
    if object == Object::Table {
        return tables::create(parser, name, replace);
    } else if object == Object::Pipeline {
        let options = options(parser)?;
        parser.expect_keywords(&[Keyword::AS, Keyword::INSERT])?;
        return Ok(Command::CreatePipeline {
            name,
            replace,
            options,
            insert: tables::insert(parser)?.into(),
        });
    } else if object == Object::Function {
        return Ok(Command::CreateFunction {
            name,
            replace,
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
        let from = Box::new(parser.parse_prefix()?);
        let options = options(parser)?;
        return Ok(Command::CreateSource { name, replace, columns, from, options });
    }
    let columns = parser.parse_parenthesized_column_list(IsOptional::Optional, false)?;
    parser.expect_keyword_is(Keyword::AS)?;
    Ok(Command::CreateView { name, replace, columns, query: parser.parse_query()? })
}

/// Parses an optional `WITH (…)` list of options.
pub(super) fn options(parser: &mut Parser) -> Parsed<Options> {
    if !eat(parser, "WITH (") {
        return Ok(Vec::new());
    }
    let options = parser.parse_comma_separated(option)?;
    parser.expect_token(&Token::RParen).map(|_| options)
}

fn dotted(parser: &mut Parser) -> Parsed<Ident> {
    let mut name = parser.parse_identifier()?;
    while parser.consume_token(&Token::Period) {
        name.value = format!("{}.{}", name.value, parser.parse_identifier()?.value);
    }
    Ok(name)
}

/// Parses `name = value`. A name by itself has the value `true`.
pub(super) fn option(parser: &mut Parser) -> Parsed<(Ident, Expr)> {
    let name = dotted(parser)?;
    if matches!(parser.peek_token().token, Token::Comma | Token::RParen) {
        return Ok((name, terms::expr("true")));
    } else if !parser.consume_token(&Token::RArrow) {
        parser.expect_token(&Token::Eq)?;
    }
    Ok((name, parser.parse_expr()?))
}

fn function(parser: &mut Parser) -> Parsed<Function> {
    parser.expect_token(&Token::LParen)?;
    let parameter = |parser: &mut Parser| {
        let name = parser.parse_identifier()?;
        let is_typed = matches!(parser.peek_token().token, Token::Word(_));
        Ok((name, is_typed.then(|| parser.parse_data_type()).transpose()?))
    };
    let parameters = parser.parse_comma_separated0(parameter, Token::RParen)?;
    parser.expect_token(&Token::RParen)?;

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

/// A function whose calls are replaced by its body.
#[derive(Clone, Debug)]
pub struct Macro {
    pub parameters: Vec<String>,
    pub body: Expr,
}

//! The statements that create, fill and maintain tables.

use sqlparser::ast::{DataType, Expr, Ident, Query};

use crate::options::{IfTaken, WithOptions};

/// What a statement other than `INSERT` does to the table that it names.
#[derive(Clone)]
pub enum Action {
    Create {
        if_taken: IfTaken,
        columns: Vec<ColumnDeclaration>,
        options: WithOptions,
        query: Option<Box<Query>>,
    },
    Alter(Vec<Alteration>),
    CreateIndex {
        name: Option<Ident>,
        if_absent: bool,
        method: Ident,
        columns: Vec<Ident>,
        options: WithOptions,
    },
    Reload,
    Maintain(Option<Box<Expr>>),
}

/// A column's declaration. Only a derived column may leave out its type.
#[derive(Clone)]
pub struct ColumnDeclaration {
    pub name: Ident,
    pub data_type: Option<DataType>,
    pub expression: Option<Expr>,
    pub default: Option<Expr>,
    pub not_null: bool,
}

/// One clause of `ALTER TABLE`.
#[derive(Clone)]
pub enum Alteration {
    Add {
        column: Box<ColumnDeclaration>,
        if_absent: bool,
    },
    Drop {
        column: Ident,
        if_exists: bool,
    },
    /// `ALTER COLUMN … SET EXPRESSION`.
    Express(Ident, Box<Expr>),
    Set(WithOptions),
    Reset(Vec<Ident>),
}

#[derive(Clone)]
pub struct Insert {
    pub table: Ident,
    pub columns: InsertColumns,
    pub overwrites: bool,
    pub period: Option<[Expr; 2]>,
    pub query: Box<Query>,
}

/// Which of a table's columns the columns of an `INSERT`'s query go to.
#[derive(Clone)]
pub enum InsertColumns {
    /// These, in order. If none are listed, all the columns that are not derived.
    Listed(Vec<Ident>),
    ByName,
}

//! The output's columns: their names, their order, and the side that each comes from.

use std::collections::HashSet;
use std::ops::Range;

use thence_error::{Error, ErrorKind, Result, Setting, message};
use thence_files::input::{Table, find_column, fold_name};
use thence_files::text::quote;

use crate::JoinOptions;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Side {
    Left,
    Right,
}

/// A column of the joined rows: where it comes from, and its name in the output.
#[derive(Clone, Debug)]
pub struct SideColumn {
    pub side: Side,
    /// The column's index on its side.
    pub index: usize,
    pub name: String,
}

pub(crate) struct OutputLayout {
    /// Each column of the joined rows, whether or not it is written here.
    pub columns: Vec<SideColumn>,
    /// The left columns that come out, with their names, in output order.
    pub left: Vec<(usize, String)>,
    pub right: Vec<(usize, String)>,
    /// The output columns in order, as ranges of `left` and `right`.
    pub stretches: Vec<(Side, Range<usize>)>,
}

impl OutputLayout {
    /// Names and orders the output columns. `known` is the index of the known-time column on the
    /// right.
    pub fn new(
        [left, right]: [&Table; 2],
        keys: &[[usize; 2]],
        known: usize,
        options: &JoinOptions,
    ) -> Result<Self> {
        let select = &options.select;
        let named = |side, table: &Table| -> Vec<SideColumn> {
            table
                .columns()
                .iter()
                .enumerate()
                .map(|(index, column)| SideColumn { side, index, name: column.name().to_owned() })
                .collect()
        };
        let mut available = named(Side::Left, left);
        let mut right = named(Side::Right, right);
        let numbers = right.pop_if(|_| options.holds_left && options.right.frame.is_some());
        right.retain(|column| keys.iter().all(|key| key[1] != column.index));
        let on_left: HashSet<String> =
            available.iter().map(|column| fold_name(&column.name)).collect();
        let mut taken: HashSet<String> =
            available.iter().chain(&right).map(|column| fold_name(&column.name)).collect();
        for SideColumn { name, .. } in
            right.iter_mut().filter(|column| on_left.contains(&fold_name(&column.name)))
        {
            while !taken.insert(fold_name(name)) {
                name.push_str("_right");
            }
        }
        available.extend(right);

        let names: Vec<&str> = available.iter().map(|column| column.name.as_str()).collect();
        let mut chosen =
            select.iter().map(|name| find_column(&names, name)).collect::<Result<Vec<_>>>()?;
        let mut seen = HashSet::new();
        if let Some(&twice) = chosen.iter().find(|&&position| !seen.insert(position)) {
            let message = message!("{} names {} twice", Setting::Select, quote(names[twice]));
            return Err(Error::new(ErrorKind::Usage, message).help("name each column once"));
        }
        if select.is_empty() {
            chosen.extend(0..available.len());
        }

        let columns: Vec<_> =
            chosen.into_iter().map(|position| available[position].clone()).collect();
        let mut written = columns.clone();
        if options.holds_left {
            written.retain(|column| column.side == Side::Right && numbers.is_none());
            written.push(numbers.unwrap_or(SideColumn {
                side: Side::Right,
                index: known,
                name: "\nmatched".to_owned(),
            }));
        }
        let mut layout =
            Self { columns, left: Vec::new(), right: Vec::new(), stretches: Vec::new() };
        for SideColumn { side, index, name } in written {
            let columns = if side == Side::Left { &mut layout.left } else { &mut layout.right };
            columns.push((index, name));
            match layout.stretches.last_mut() {
                Some((last, range)) if *last == side => range.end += 1,
                _ => layout.stretches.push((side, columns.len() - 1..columns.len())),
            }
        }
        Ok(layout)
    }

    /// Merges one item for each left column and one for each right column into output order.
    pub fn arrange<T: Clone>(&self, left: Vec<T>, right: Vec<T>) -> Vec<T> {
        let stretch = |(side, range): &(Side, Range<usize>)| match side {
            Side::Left => &left[range.clone()],
            Side::Right => &right[range.clone()],
        };
        self.stretches.iter().flat_map(stretch).cloned().collect()
    }
}

//! The output's columns: their names, their order, and the side that each comes from.

use std::collections::HashSet;
use std::ops::Range;

use thence_files::input::{Table, find_column, fold_name};
use thence_files::text::quote;
use thence_files::{Error, ErrorKind, Result};

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Side {
    Left,
    Right,
}

pub(super) struct Layout {
    /// The left columns that come out, with their names, in output order.
    pub left: Vec<(usize, String)>,
    pub right: Vec<(usize, String)>,
    /// The output, as stretches of `left` and `right`.
    pub stretches: Vec<(Side, Range<usize>)>,
}

impl Layout {
    pub fn new(
        left: &Table,
        right: &Table,
        keys: &[[usize; 2]],
        select: &[String],
    ) -> Result<Self> {
        let named = |side, table: &Table| -> Vec<(Side, usize, String)> {
            table
                .columns()
                .iter()
                .enumerate()
                .map(|(i, c)| (side, i, c.name().to_owned()))
                .collect()
        };
        let (mut all, mut right) = (named(Side::Left, left), named(Side::Right, right));
        right.retain(|(_, column, _)| keys.iter().all(|key| key[1] != *column));
        let on_left: HashSet<String> = all.iter().map(|(.., name)| fold_name(name)).collect();
        let mut taken: HashSet<String> =
            all.iter().chain(&right).map(|(.., name)| fold_name(name)).collect();
        for (.., name) in right.iter_mut().filter(|(.., name)| on_left.contains(&fold_name(name))) {
            while !taken.insert(fold_name(name)) {
                name.push_str("_right");
            }
        }
        all.extend(right);

        let names: Vec<&str> = all.iter().map(|(.., name)| name.as_str()).collect();
        let mut chosen =
            select.iter().map(|name| find_column(&names, name)).collect::<Result<Vec<_>>>()?;
        let mut seen = HashSet::new();
        if let Some(&twice) = chosen.iter().find(|&&position| !seen.insert(position)) {
            let message = format!("--select names {} twice", quote(names[twice]));
            return Err(Error::new(ErrorKind::Usage, message).help("name each column once"));
        }
        if select.is_empty() {
            chosen.extend(0..all.len());
        }

        let mut layout = Self { left: Vec::new(), right: Vec::new(), stretches: Vec::new() };
        for (side, column, name) in chosen.into_iter().map(|position| all[position].clone()) {
            let columns = if side == Side::Left { &mut layout.left } else { &mut layout.right };
            columns.push((column, name));
            match layout.stretches.last_mut() {
                Some((last, range)) if *last == side => range.end += 1,
                _ => layout.stretches.push((side, columns.len() - 1..columns.len())),
            }
        }
        Ok(layout)
    }

    /// Puts something about each left and each right column in output order.
    pub fn arrange<T: Clone>(&self, left: Vec<T>, right: Vec<T>) -> Vec<T> {
        let stretch = |(side, range): &(Side, Range<usize>)| match side {
            Side::Left => &left[range.clone()],
            Side::Right => &right[range.clone()],
        };
        self.stretches.iter().flat_map(stretch).cloned().collect()
    }
}

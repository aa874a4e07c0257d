//! Matching the names of columns and fields, which files and users spell in different ways.

use std::collections::HashMap;

use thence_error::{Error, ErrorCode, ErrorKind, Result};
use unicode_normalization::UnicodeNormalization;

use crate::text::{quote, trim};

/// Normalizes a name for comparison: its case, its white space and its Unicode form.
pub fn fold_name(name: &str) -> String {
    let words = trim(name).split_whitespace().collect::<Vec<_>>().join(" ");
    words.to_lowercase().nfc().collect()
}

/// For each of `names`, the position of its partner among `others`: the same name if it is there,
/// else one that is left over and the same by [`fold_name`].
pub(crate) fn pair_names(names: &[&str], others: &[&str]) -> Vec<Option<usize>> {
    let mut partners = vec![None; names.len()];
    let mut is_taken = vec![false; others.len()];
    for key in [str::to_owned as fn(&str) -> String, fold_name] {
        let mut free = HashMap::<String, Vec<usize>>::new();
        for index in (0..others.len()).rev().filter(|&index| !is_taken[index]) {
            free.entry(key(others[index])).or_default().push(index);
        }
        for (name, partner) in
            names.iter().zip(&mut partners).filter(|(_, partner)| partner.is_none())
        {
            *partner = free.get_mut(&key(name)).and_then(Vec::pop);
            partner.iter().for_each(|&index| is_taken[index] = true);
        }
    }
    partners
}

/// The position of `wanted` among `names`: as written if it is there, else by [`fold_name`].
pub fn find_column(names: &[&str], wanted: &str) -> Result<usize> {
    let positions = |fits: &dyn Fn(&str) -> bool| -> Vec<usize> {
        (0..names.len()).filter(|&i| fits(names[i])).collect()
    };
    let folded = fold_name(wanted);
    let mut candidates = positions(&|name| name == wanted);
    if candidates.is_empty() {
        candidates = positions(&|name| fold_name(name) == folded);
    }
    match candidates[..] {
        [position] => Ok(position),
        [] => Err(Error::new(ErrorKind::Column, format!("there is no column {}", quote(wanted)))
            .coded(ErrorCode::UndefinedColumn)
            .help(suggestion(names, &folded))),
        [first, second, ..] => Err(Error::new(
            ErrorKind::Column,
            format!("{} could mean column {} or {}", quote(wanted), first + 1, second + 1),
        )
        .help("give one of them another name")),
    }
}

fn suggestion(names: &[&str], folded: &str) -> String {
    let mut shown: Vec<String> = names.iter().take(12).map(|name| quote(name)).collect();
    if names.len() > shown.len() {
        shown.push(format!("and {} more", names.len() - shown.len()));
    }
    let columns = format!("the columns are {}", shown.join(", "));
    let likeness = |name: &&str| {
        let name: String = fold_name(name).chars().take(100).collect();
        strsim::jaro_winkler(&name, folded)
            .max(strsim::normalized_damerau_levenshtein(&name, folded))
    };
    let nearest =
        names.iter().map(|name| (likeness(name), name)).max_by(|a, b| a.0.total_cmp(&b.0));
    match nearest {
        Some((likeness, name)) if likeness >= 0.6 => {
            format!("did you mean {}? T{}", quote(name), &columns[1..])
        }
        _ => columns,
    }
}

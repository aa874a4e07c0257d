//! One side's output columns. Text stays as typed for CSV, and gets its type for other formats.

use std::ops::Range;
use std::sync::Arc;

use arrow::array::{ArrayRef, AsArray};
use arrow::compute::cast;
use arrow::datatypes::{DataType, Field};
use thence_error::{Message, Result};
use thence_files::input::{Part, Size, Survey, Table, Typing};
use thence_files::output::OutputColumn;
use thence_files::text::{Spelling, convert};

use crate::times::TickReader;

pub(crate) struct Payload<'a> {
    pub table: &'a Table,
    pub columns: Vec<usize>,
    outputs: Vec<OutputColumn>,
    /// For each column, the spelling to parse it with, if it is text that is given a type.
    conversions: Vec<Option<Spelling>>,
}

impl<'a> Payload<'a> {
    pub(super) fn new(
        survey: &Survey<'a>,
        named: &[(usize, String)],
        clocks: &[&TickReader],
        is_typed: bool,
        notices: &mut Vec<Message>,
    ) -> Self {
        let table = survey.table();
        let mut payload = Self {
            table,
            columns: Default::default(),
            outputs: Default::default(),
            conversions: Default::default(),
        };
        for (index, name) in named {
            let column = &table.columns()[*index];
            let mut data_type = column.data_type.clone();
            if is_typed && column.typing != Typing::Declared {
                data_type = survey.data_type(*index);
                let is_compact =
                    |clock: &&TickReader| clock.column == *index && clock.reads_compact_dates();
                if data_type.is_numeric() && clocks.iter().any(is_compact) {
                    data_type = DataType::Date32;
                }
                notices.extend(survey.notice(*index));
            }
            let is_converted = data_type != column.data_type;
            let field = match is_converted {
                true => Field::new(name, data_type.clone(), true),
                false => column.field.as_ref().clone().with_name(name),
            };
            let field = Arc::new(field);
            let stored = column.stored.clone().filter(|_| !is_converted);
            payload.columns.push(*index);
            payload.outputs.push(OutputColumn { field, data_type, stored, copied: false });
            payload.conversions.push(is_converted.then(|| survey.spelling(*index)));
        }
        payload
    }

    pub fn output_columns(&self) -> Vec<OutputColumn> {
        self.outputs.clone()
    }

    pub fn size(&self) -> Size {
        self.table.size(&self.columns)
    }

    /// Turns the arrays of some of the columns, as `part` gave them, into those of the output.
    pub fn typed(
        &self,
        part: &Part<'_>,
        range: Range<usize>,
        arrays: &[ArrayRef],
    ) -> Result<Vec<ArrayRef>> {
        let typed = |(index, array): (usize, &ArrayRef)| {
            let Some(spelling) = self.conversions[index] else { return Ok(array.clone()) };
            let cells = cast(array, &DataType::Utf8)?;
            convert(cells.as_string(), &self.outputs[index].data_type, spelling)
                .map_err(|fault| part.locate_error(self.columns[index], fault))
        };
        range.zip(arrays).map(typed).collect()
    }
}

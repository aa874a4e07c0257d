//! Tasks that take their rows back, or fail.

use std::sync::Arc;

use arrow::array::{ArrayRef, Int64Array};
use thence_error::{Error, ErrorKind, Result};
use thence_exchange::{Arrival, Inbox, Notes, Outbox};

use crate::network::{Network, integers};

fn put(outbox: &mut Outbox, values: &[i64]) -> Result<()> {
    let arrays: [ArrayRef; 1] = [Arc::new(Int64Array::from(values.to_vec()))];
    outbox.put(outbox.partitioner.whole(&arrays, values.len(), Some(0))?)
}

fn starts_again(outbox: &mut Outbox) -> Result<()> {
    put(outbox, &[7, 8, 9])?;
    outbox.begin()?;
    put(outbox, &[1, 2])
}

#[test]
fn only_a_cautious_job_can_withdraw_rows() {
    let mut network = Network::new(&[1]);
    let refusal = network.run(0, 0, starts_again).unwrap_err();
    assert_eq!(refusal.retry, Some(thence_error::Retry::RowsWithdrawn));

    network.job_spec.is_cautious = true;
    network.run(0, 0, starts_again).unwrap();
    let notes = Notes::default();
    assert_eq!(integers(network.sent[0][0].inbox(&notes).rows(Arrival::InTurn)), [1, 2]);
    assert_eq!(notes.all()[0].rows, 2);
}

#[test]
fn the_first_bad_row_fails_the_job_whichever_task_ends_first() {
    let mut network = Network::new(&[3]);
    for task in [2, 1, 0] {
        let sent = network.run(0, task, |outbox| {
            put(outbox, &[task as i64])?;
            match task {
                0 => Ok(()),
                _ => Err(Error::new(ErrorKind::Malformed, format!("task {task}"))),
            }
        });
        sent.unwrap();
    }
    let mut rows = network.sent[0][0].inbox(&Notes::default()).rows(Arrival::InTurn);
    assert_eq!(integers(rows.by_ref().take(2)), [0, 1]);
    let error = rows.next().unwrap().err().unwrap();
    assert_eq!((error.kind, error.message.as_str()), (ErrorKind::Malformed, "task 1"));
}

#[test]
fn a_fault_of_the_machine_fails_the_task_itself() {
    let mut network = Network::new(&[1]);
    let failed = network.run(0, 0, |_| Err(Error::new(ErrorKind::Io, "the disk has gone")));
    assert_eq!(failed.unwrap_err().kind, ErrorKind::Io);
}

#[test]
fn a_packet_that_is_cut_short_is_an_error() {
    let mut network = Network::new(&[1]);
    network.run(0, 0, |outbox| put(outbox, &[1, 2, 3])).unwrap();
    let whole = network.sent[0][0].clone();
    let packet = &whole.0[0][0];
    // Either the trailer is cut, or the rows before it.
    let trailer = &packet[packet.len() - 24..];
    let damaged = [packet[..10].to_vec(), [&packet[..packet.len() / 2], trailer].concat()];
    for bytes in damaged {
        let mut mailbox = whole.clone();
        mailbox.0[0][0] = bytes.into();
        let rows = Inbox::new(Arc::new(mailbox), &Notes::default()).and_then(|inbox| {
            inbox.rows(Arrival::InTurn).try_for_each(|rows| rows?.unpack().map(drop))
        });
        assert_eq!(rows.unwrap_err().kind, ErrorKind::Internal);
    }
}

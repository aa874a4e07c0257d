//! A database's commits, segments and clean-up, on simulated storage and against a model. A table
//! is modelled as the list of the numbers that have been appended to it.

mod cleanup;
mod faults;
mod fixture;
mod races;
mod segments;

//! The text by which a checkpoint identifies a job.

use thence_engine::Session;
use thence_files::output::{Target, WriteOptions};
use thence_parser::Script;
use thence_runtime::Resources;

use crate::client::with_room;

/// Describes `query` in a session that has run `definitions`.
fn describe(definitions: &[&str], query: &str) -> String {
    let mut session = Session::new(Resources::new(Some(1 << 28), Some(1), None), None).unwrap();
    let output = WriteOptions::new(Target::Stdout, None, None).unwrap();
    for statement in Script::parse("query", &definitions.join(";")).unwrap().statements {
        session.execute(&statement, &output).unwrap();
    }
    session.describe(&Script::parse("query", query).unwrap().statements[0]).unwrap()
}

#[test]
fn a_job_is_described_by_the_definitions_that_it_names() {
    with_room(|| {
        let definitions = [
            "CREATE OR REPLACE FUNCTION Z(a) AS a + 1",
            "CREATE VIEW m AS SELECT z(1) AS \"A\", 'Text' AS b",
            "CREATE FUNCTION b() AS 2",
            "CREATE VIEW unused AS SELECT 1",
        ];
        assert_eq!(
            describe(&definitions, "SELECT * /* all */ FROM M"),
            "b: create function b ( ) as 2\n\
             m: create view m as select z ( 1 ) as \"A\" , 'Text' as b\n\
             z: create function z ( a ) as a + 1\n\
             select * from m"
        );
    });
}

#[test]
fn a_view_and_a_function_of_one_name_are_both_described() {
    with_room(|| {
        let view = "CREATE VIEW n AS SELECT 1 AS a";
        let function = "CREATE FUNCTION n(a) AS a + 1";
        let both = "n: create view n as select 1 as a\n\
                    n(: create function n ( a ) as a + 1\n\
                    select n ( a ) from n";
        assert_eq!(describe(&[view, function], "SELECT n(a) FROM n"), both);
        assert_eq!(describe(&[function, view], "SELECT n(a) FROM n"), both);
        let alone = describe(&[view], "FROM n");
        assert_eq!(describe(&[view, function], "FROM n"), alone);
        assert_eq!(describe(&[view, function, "DROP FUNCTION n"], "FROM n"), alone);
        assert_eq!(
            describe(&[function, view], "SELECT n(1)"),
            describe(&[function], "SELECT n(1)")
        );
    });
}

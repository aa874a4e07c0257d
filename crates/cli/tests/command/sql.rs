//! `thence sql` as a command. The dialect's own tests are the `.slt` files.

use std::fs::File;

use crate::folder::{Folder, succeeded};

impl Folder {
    #[track_caller]
    fn sql(&self, script: &str, flags: &str) -> (String, String) {
        self.write("q.sql", script).run(&format!("sql -f q.sql {flags}"))
    }

    #[track_caller]
    fn refuses_sql(&self, script: &str, flags: &str, words: &[&str]) {
        self.write("q.sql", script).refuses(&format!("sql -f q.sql {flags}"), words);
    }
}

#[test]
fn each_query_prints_and_a_file_takes_the_last() {
    let folder = Folder::new();
    let script = "\u{feff}-- two\r\nSELECT ';' AS a;;\r\nSELECT 2 AS b; CREATE VIEW v AS SELECT 3";
    assert_eq!(folder.sql(script, "").0, "a\n;\nb\n2\n");
    assert_eq!(folder.sql(script, "-o out.jsonl").0, "a\n;\n");
    assert_eq!(folder.read("out.jsonl"), "{\"b\":2}\n");
    folder.refuses_sql("COPY (SELECT 1) TO 'early.csv';\nSELECT (", "", &["q.sql, line 2"]);
}

#[test]
fn standard_input_is_the_script_or_a_table() {
    let folder = Folder::with("n\n1\n2\n", "SELECT 7 AS n");
    let run = |arguments: &[&str], input: &str| {
        let mut command = folder.command("sql");
        command.args(arguments).stdin(File::open(folder.path(input)).unwrap());
        succeeded(command.output().unwrap()).0
    };
    assert_eq!(run(&[], "r.csv"), "n\n7\n");
    assert_eq!(
        run(&["-- twice\nSELECT sum(n) AS n FROM '-'; FROM '-' LIMIT 1"], "l.csv"),
        "n\n3\nn\n1\n"
    );
}

#[test]
fn rejects_are_kept_once_with_their_reasons() {
    let folder = Folder::with("k,v\na,1\nb,x\nc\nd,4\n", "");
    folder.write("j.jsonl", "{\"k\":\"a\"}\n{\"k\":\n{\"k\":\"d\"}\n");
    let query = "WITH t AS (SELECT k, v::INT AS v FROM 'l.csv')
        SELECT k, t.v + u.v AS v FROM t JOIN t u USING (k) JOIN 'j.jsonl' USING (k)";
    folder.refuses_sql(query, "", &["l.csv, line 4"]);
    let (out, said) = folder.sql(query, "--rejects bad.csv");
    assert_eq!(out, "k,v\na,2\nd,8\n");
    assert!(said.contains("3 rows rejected"), "{said}");
    let (kept, _) = folder.sql("SELECT file, line, \"column\", row FROM 'bad.csv'", "");
    assert_eq!(
        kept,
        "file,line,column,row\nj.jsonl,2,,\"{\"\"k\"\":\"\nl.csv,3,v,\"b,x\"\nl.csv,4,v,c\n"
    );
}

#[test]
fn a_late_failure_names_its_line_and_keeps_the_old_output() {
    let folder = Folder::with(format!("v\n{}x\n", "1\n".repeat(100_000)), "");
    let copy = "COPY (SELECT v::INT FROM 'l.csv' WHERE v <> '2') TO 'out.csv'";
    folder.write("out.csv", "old").refuses_sql(
        copy,
        "--memory 1MB",
        &["l.csv, line 100002", "\"x\""],
    );
    assert_eq!(folder.read("out.csv"), "old");
}

#[test]
fn what_cannot_spill_says_so() {
    for call in ["sum(i) OVER (ORDER BY i ROWS 190000 PRECEDING)", "list(i)"] {
        let query = format!("SELECT {call} FROM range(200000)");
        Folder::new().refuses_sql(&query, "--memory 1MB", &["cannot spill", "--memory"]);
    }
}

#[test]
fn a_spine_takes_ten_tables() {
    let join = |n| {
        format!(
            "ASOF LEFT JOIN (SELECT (i * 7919 % 3000) * {n} AS t FROM range(3000)) f{n} ON i >= f{n}.t "
        )
    };
    let sum = (1..=10).map(|n| format!("f{n}.t")).collect::<Vec<_>>().join(" + ");
    let query =
        format!("SELECT {sum} AS s FROM range(2000) {}", (1..=10).map(join).collect::<String>());
    let lines = (0..2_000).map(|i| format!("{}\n", (1..=10).map(|n| i / n * n).sum::<i32>()));
    let expected = "s\n".to_owned() + &lines.collect::<String>();
    for flags in ["", "--memory 1MB --threads 1"] {
        assert!(Folder::new().sql(&query, flags).0 == expected, "with {flags:?}");
    }
}

#[test]
fn limits() {
    let refuses = |script: String, words| Folder::new().refuses_sql(&script, "", &[words]);
    refuses(format!("SELECT {}1{}", "(".repeat(101), ")".repeat(101)), "100 levels");
    refuses(format!("SELECT 1{}", " + 1".repeat(50_000)), "1000 operators");
    refuses(format!("SELECT 1{}", " UNION ALL SELECT 1".repeat(20_000)), "2000 relations");
    refuses(
        format!(
            "SELECT CASE WHEN true THEN 1 END{}",
            " + CASE WHEN true THEN 1 END".repeat(50_000)
        ),
        "1000 operators",
    );
    refuses(format!("SELECT 1{}", "::INT".repeat(4_990)), "1000 operators");
    refuses(format!("FROM range(1){}", " CROSS JOIN range(1)".repeat(20_000)), "2000 relations");
    let doubled = |step: fn(usize) -> String| (0..40).map(step).collect::<String>();
    refuses(
        format!("SELECT 1 AS a0{}", doubled(|n| format!(", a{n} + a{n} AS a{}", n + 1))),
        "200000 terms",
    );
    let tables = doubled(|n| format!(", t{} AS (FROM t{n} UNION ALL FROM t{n})", n + 1));
    refuses(format!("WITH t0 AS (SELECT 1){tables} FROM t40"), "2000 relations");
    refuses("PIVOT range(30000) ON i".into(), "20000 columns");
}

//! `thence check` and `thence audit` as commands. Their verdicts are tested in their own crate.

use std::io::Write;

use serde_json::{Value, json};

use crate::folder::Folder;

const ROWS: &str = "k,day,v\na,2024-01-03,3\na,2024-01-01,1\nb,2024-01-02,2\nb,2024-01-04,4\n";
const SOURCE: &str = "CREATE SOURCE t FROM 'l.csv' WITH (known = 'day');\n";
const LEAK: &str = "SELECT day, lead(v) OVER (ORDER BY day) AS next FROM t";

impl Folder {
    /// The exit code, and all that is printed.
    fn answer(&self, arguments: &str, more: &[&str]) -> (i32, String) {
        let output = self.command(arguments).args(more).output().unwrap();
        let text = String::from_utf8([output.stdout, output.stderr].concat()).unwrap();
        assert!(!self.names().iter().any(|name| name.starts_with("thence-")), "a folder is left");
        (output.status.code().unwrap(), text)
    }

    #[track_caller]
    fn says(&self, (arguments, more): (&str, &[&str]), code: i32, words: &[&str]) {
        let (own, text) = self.answer(arguments, more);
        assert!(own == code && words.iter().all(|word| text.contains(word)), "{own}: {text}");
    }

    /// Audits a shell script, which gets the source as `$0` and the result as `$1`.
    #[track_caller]
    fn audits(&self, flags: &str, script: &str, code: i32, words: &[&str]) {
        let program = ["--", "sh", "-c", script, "{t}", "{out}"];
        self.says((&format!("audit --known t=day {flags}"), &program), code, words);
    }
}

#[test]
fn the_codes_are_zero_one_and_two() {
    let folder = Folder::with(ROWS, "");
    for verb in ["check", "audit"] {
        let judge = |query: &str, flags: &str, code, words| {
            folder.write("q.sql", format!("{SOURCE}{query}"));
            folder.says((&format!("{verb} -f q.sql {flags}"), &[]), code, words);
        };
        judge("FROM t", "", 0, &["q.sql, line 2"]);
        judge(LEAK, "", 1, &["\"next\""]);
        judge(LEAK, "--allow NEXT", 0, &[]);
        judge(&format!("FROM t; COPY ({LEAK}) TO 'out.csv'"), "", 1, &["line 2"]);
        judge("FROM 'l.csv'", "", 1, &["not a declared source", "^^^^^^^"]);
        judge("SELECT day, random() AS r FROM t", "", 1, &["\"r\""]);
        judge("FROM t", "--allow nxt", 2, &["\"nxt\""]);
        judge("FROM t", "--allow day", 2, &["--allow"]);
        judge("FROM t", "--time k", 2, &["VARCHAR"]);
        judge("FROM t", "--time v", 2, &["cannot be compared"]);
        judge("SELECT v FROM t", "", 2, &["--time"]);
        judge("SELECT w FROM t", "", 2, &["no column"]);
        judge("", "", 2, &["no query"]);
    }
    assert_eq!(folder.names(), ["l.csv", "q.sql", "r.csv"]);
}

#[test]
fn json_says_where_and_what() {
    let folder = Folder::with(ROWS, "");
    folder.write("q.sql", format!("{SOURCE}{LEAK}"));
    let parsed = |command| serde_json::from_str::<Value>(&folder.answer(command, &[]).1).unwrap();
    let checked = parsed("check -f q.sql --format json");
    let leak = &checked["jobs"][0]["leaks"][0];
    let found = json!([checked["ok"], leak["columns"], leak["rows"], leak["line"], leak["sql"]]);
    assert_eq!(found, json!([false, ["next"], false, 2, "lead(v) OVER (ORDER BY day)"]));

    let audited = parsed("audit -f q.sql --format json");
    let job = &audited["jobs"][0];
    let difference = &audited["jobs"][0]["difference"];
    assert_eq!(job["cuts"], json!(["2024-01-01", "2024-01-02", "2024-01-03"]));
    assert_eq!(difference["columns"], json!({"next": 1}));
    assert_eq!(difference["example"]["whole"], json!({"day": "2024-01-01", "next": "2"}));
    assert_eq!(parsed("check -f none.sql --format json")["error"]["file"], "none.sql");
}

#[test]
fn sql_runs_only_what_is_proved() {
    let folder = Folder::with(ROWS, "");
    folder.write("q.sql", format!("{SOURCE}{LEAK}"));
    folder.refuses("sql --check -f q.sql -o out.csv", &["\"next\" may look ahead"]);
    folder.refuses("sql --allow next -f q.sql", &["add --check"]);
    assert!(folder.run("sql --check --allow next -f q.sql").0.contains("2024-01-01,2\n"));
    folder.says(("sql --check", &["SELECT 7"]), 0, &["7"]);
}

#[test]
fn check_proves_things_of_the_types_of_the_whole_file() {
    let query = "CREATE SOURCE t FROM 'l.csv' WITH (known = 'at');
        SELECT at, x FROM t WHERE x IN (SELECT x FROM t early WHERE early.at::BIGINT <= t.at)";
    let whole = format!("at,x\n{}", "1,5\n".repeat(9_999));
    for (rows, code) in [(whole.clone(), 0), (whole + "1.25,5\n", 1)] {
        let folder = Folder::with(rows, "");
        folder.write("q.sql", query);
        folder.says(("check -f q.sql", &[]), code, &[]);
    }
}

#[test]
fn a_proof_that_needs_local_times_in_order_looks_for_one_that_the_clocks_skip() {
    let query = "CREATE SOURCE t FROM 'l.csv' WITH (known = 'ts', timezone = 'Europe/Berlin');
        SELECT ts AT TIME ZONE 'Europe/Berlin' AS instant, count(*) OVER (ORDER BY ts) FROM t";
    for (clock, code, words) in [("01:45", 0, "point in time"), ("02:45", 1, "02:45:00")] {
        let folder = Folder::with(format!("ts\n2024-03-31 {clock}:00\n2024-03-31 03:05:00\n"), "");
        folder.write("q.sql", query);
        folder.says(("check --time instant -f q.sql", &[]), code, &[words]);
    }
}

#[test]
fn any_program_can_be_audited() {
    let folder = Folder::with(ROWS, "");
    let flags = "--source t=l.csv";
    folder.audits(flags, "(head -1 $0; tail -n +2 $0 | sort -r) > $1", 0, &["3 rows, at 3 cuts"]);
    let total = r#"awk -F, 'NR==FNR {n=NR; next} {print $0 "," (FNR==1 ? "n" : n)}' $0 $0 > $1"#;
    folder.audits(flags, total, 1, &["\"n\" (up to 3 rows)", "n = 5", "n = 2"]);
    folder.audits(flags, "sed \"2,\\$s/$/$$/\" $0 > $1", 1, &["not repeatable", "\"v\""]);
    folder.audits(flags, "head -1 $0 > $1", 2, &["no rows were compared"]);
    folder.audits(flags, "echo it broke; exit 3", 2, &["exit status: 3", "it broke"]);
    folder.audits(flags, "grep -q 01-04 $0 && cp $0 $1", 2, &["cut off at 2024-01-01"]);
    folder.audits(flags, "true", 2, &["wrote nothing"]);
    folder.audits(flags, "cp l.csv $1", 0, &["reads the paths"]);
    folder.audits("--source t=l.csv --delay t=1d", "cp $0 $1", 1, &["the set of rows"]);
    folder.audits("--source t=l.csv --delay u=1d", "cp $0 $1", 2, &["--known u="]);
    folder.says(("audit --source t=l.csv --known t=day -- cp l.csv {out}", &[]), 2, &["no {t}"]);
    // No shell reads the arguments.
    folder.says(
        ("audit --source t=l.csv --known t=day -- cp {t} {out};true", &[]),
        2,
        &["wrote nothing"],
    );
}

#[test]
fn floats_agree_to_nine_digits_and_whole_numbers_to_all() {
    let folder = Folder::with(ROWS, "");
    for (whole, cut, code) in [
        ("1.0", "1", 0),
        ("0.3", "0.30000000000000004", 0),
        ("0.3", "0.300001", 1),
        ("9007199254740993", "9007199254740992", 1),
        ("", "NaN", 0),
        ("0", "", 1),
    ] {
        let value = format!("$(grep -q 01-04 $0 && echo {whole} || echo {cut})");
        let script = format!("printf 'day,x\\n2024-01-01,%s\\n2024-01-01,5\\n' \"{value}\" > $1");
        folder.audits("--source t=l.csv", &script, code, &[]);
    }
}

/// What the program is given at the one cut, by way of a script that keeps a copy.
fn copy_of(name: &str, bytes: &[u8], source: &str) -> Folder {
    let folder = Folder::with(ROWS, "");
    let keep = "rm -rf seen; mkdir seen; cp -r $0 seen; cp l.csv $1";
    folder.write(name, bytes).audits(&format!("--source t={source}"), keep, 0, &[]);
    folder
}

#[test]
fn copies_keep_their_bytes() {
    let [head, early, late] =
        ["Report\r\n\r\nday;note\r\n", "31.01.2024;\"é\r\n1,50\"\r\n", "01.02.2024;x\r\n"];
    let utf16 = |text: String| {
        [0xfeff].into_iter().chain(text.encode_utf16()).flat_map(u16::to_le_bytes).collect()
    };
    let encodings: [fn(String) -> Vec<u8>; 3] =
        [String::into_bytes, utf16, |text| text.chars().map(|own| own as u8).collect()];
    for encode in encodings {
        let folder = copy_of("t.txt", &encode([head, late, early, late].concat()), "t.txt");
        assert_eq!(
            std::fs::read(folder.path("seen/t.txt")).unwrap(),
            encode([head, early].concat())
        );
    }

    let lines = "\u{feff}{\"day\":\"2024-02-01\"}\n{ \"day\": \"2024-01-31\", \"x\": 1.50 }";
    let mut zipped = flate2::write::GzEncoder::new(Vec::new(), Default::default());
    zipped.write_all(lines.as_bytes()).unwrap();
    let folder = copy_of("all/y=1/t.jsonl.gz", &zipped.finish().unwrap(), "all");
    let seen = std::fs::File::open(folder.path("seen/0/y=1/t.jsonl.gz")).unwrap();
    let seen = std::io::read_to_string(flate2::read::GzDecoder::new(seen)).unwrap();
    assert_eq!(seen, "\u{feff}{ \"day\": \"2024-01-31\", \"x\": 1.50 }");
}

#[test]
fn a_workbook_is_copied_as_csv() {
    let mut workbook = rust_xlsxwriter::Workbook::new();
    workbook.add_worksheet().write_column(0, 0, ["day", "2024-01-05", "2024-01-06"]).unwrap();
    let folder = copy_of("t.xlsx", &workbook.save_to_buffer().unwrap(), "t.xlsx");
    assert_eq!(folder.read("seen/t.csv"), "day\n2024-01-05\n");
    folder.audits("--source t=t.xlsx", "cp $0 $1", 0, &["gets its sheet as CSV"]);
}

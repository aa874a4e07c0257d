-- Forms that a researcher types from habit in DuckDB, one to a line. `test_everyday.py` runs each in both
-- engines. A line that is only an expression is selected from t.csv.

-- Aggregates
any_value(k)
approx_count_distinct(k)
arbitrary(k)
arg_max(k, x)
arg_max(x, day, 2)
arg_min(x, y, 2)
argmax(k, x)
argmin(k, x)
array_agg(x ORDER BY x DESC)
avg(day)
avg(ts)
avg(x) FILTER (WHERE k = 'a')
avg(x) FILTER (k = 'a')
bit_and(x)
bool_and(x > 0)
bool_or(x > 10)
corr(x, y)
count()
count(DISTINCT k)
count(DISTINCT (k, x))
count_if(x > 3)
countif(x > 3)
covar_pop(x, y)
covar_samp(x, y)
entropy(k)
favg(y)
first(x ORDER BY day)
fsum(y)
geomean(x)
geometric_mean(x)
group_concat(k)
group_concat(k, '|')
kahan_sum(y)
kurtosis(y)
kurtosis_pop(y)
last(x ORDER BY day)
list(DISTINCT k ORDER BY k)
list(x)
listagg(k, ',')
mad(y)
max(x, 2)
max_by(k, x)
max_by(k, x, 2)
mean(y)
median(day)
median(ts)
median(x)
min(day)
min_by(k, y)
mode(x % 3)
mode() WITHIN GROUP (ORDER BY x % 3)
percentile_cont(0.25) WITHIN GROUP (ORDER BY y)
percentile_disc(0.25) WITHIN GROUP (ORDER BY y)
product(x)
quantile(x, 0.5)
quantile_cont(day, 0.5)
quantile_cont(y, 0.9)
quantile_cont(y, [0.25, 0.75])
quantile_disc(k, 0.5)
quantile_disc(x, [0.1, 0.9])
regr_intercept(y, x)
regr_r2(y, x)
regr_slope(y, x)
sem(y)
skewness(y)
stddev(y)
stddev_pop(y)
stddev_samp(y)
string_agg(k, '-' ORDER BY x)
sum(DISTINCT x)
sum(x > 3)
sumkahan(y)
var_pop(y)
var_samp(y)
variance(y)
wavg(y, x)
weighted_avg(y, x)

-- Windows
cume_dist() OVER (ORDER BY x)
dense_rank() OVER (ORDER BY k)
first_value(y IGNORE NULLS) OVER (ORDER BY day)
kurtosis(y) OVER ()
lag(x, 2, 0) OVER (ORDER BY day)
lead(x) OVER (PARTITION BY k ORDER BY day)
list(x) OVER (ORDER BY day ROWS 1 PRECEDING)
mad(y) OVER (ORDER BY day ROWS 2 PRECEDING)
nth_value(x, 2) OVER (ORDER BY day)
ntile(3) OVER (ORDER BY x)
percent_rank() OVER (ORDER BY x)
product(1 + y / 100) OVER (ORDER BY day)
quantile_cont(y, 0.3) OVER (ORDER BY day ROWS 3 PRECEDING)
quantile_disc(x, 0.5) OVER (ORDER BY day ROWS 2 PRECEDING)
rank_dense() OVER (ORDER BY k)
sum(DISTINCT x % 3) OVER (ORDER BY day ROWS 2 PRECEDING)
string_agg(k, '') OVER (ORDER BY day ROWS 1 PRECEDING)
sum(x) OVER (ORDER BY day RANGE BETWEEN INTERVAL 30 DAYS PRECEDING AND CURRENT ROW)

-- Numbers
@(-x)
abs(-y)
acos(y / 100)
atan2(x, y)
bit_count(x)
cbrt(x)
ceil(y)
ceiling(y)
degrees(y)
divide(x, 2)
even(y)
exp(y)
factorial(x::INT % 5)
fdiv(y, 2)
floor(y)
fmod(y, 2)
gamma(x)
gcd(x, 6)
greatest(x, 3)
isfinite(y)
isnan(y)
lcm(x, 6)
least(x, y)
lgamma(x)
ln(x)
log(x)
log(2, x)
log10(x)
log2(x)
pi()
pow(x, 2)
radians(y)
round(y)
round(y, 1)
round(x, -1)
round_even(y, 0)
sign(y)
signbit(y)
sqrt(x)
tanh(y)
trunc(y)
x % 2
x & 3
x ** 2
x // 2
x << 1
xor(x, 3)
1_000 * x
'inf'::DOUBLE > y
'infinity'::DOUBLE > y
y::DECIMAL(10, 2)
x BETWEEN 2 AND 5
x IN (1, 2)
x IN [1, 2]

-- Times
age(ts, TIMESTAMP '2020-03-15 10:00:00')
age(day, DATE '2024-03-31')
century(day)
date_add(day, INTERVAL 2 MONTH)
date_diff('day', day, DATE '2025-01-01')
date_diff('quarter', day, DATE '2025-01-01')
date_part('year', day)
date_sub('month', day, DATE '2025-01-15')
date_sub('day', ts, TIMESTAMP '2025-01-15')
date_trunc('month', day)
date_trunc('quarter', ts)
date_trunc('week', ts)
datepart('dow', day)
datetrunc('year', ts)
day + 7
day + INTERVAL 1 YEAR
day + INTERVAL (x) DAY
day + x * INTERVAL '1 day'
day + TIME '09:30'
day - DATE '2024-01-01'
day < 'infinity'
day > '-infinity'::DATE
coalesce(day, DATE 'infinity') > DATE '2024-03-01'
day >= '2024-02-01'
dayname(day)
dayofmonth(day)
dayofweek(day)
dayofyear(day)
decade(day)
epoch(ts)
epoch(ts - TIMESTAMP '2024-01-01')
epoch_ms(ts)
epoch_ms(x * 1000)
epoch_ns(ts)
epoch_us(ts)
extract(epoch FROM ts)
extract(isodow FROM day)
extract(month FROM day)
extract('year' FROM ts)
hour(ts)
INTERVAL '1 hour' * x
INTERVAL '1 hour' * 1.5
INTERVAL '1 day' / 4
(ts - TIMESTAMP '2023-01-01') / 2
INTERVAL 90 MINUTE
isfinite(day)
isodow(day)
isoyear(day)
julian(day)
last_day(day)
make_date(2024, 1, x)
make_time(9, 30, x)
make_timestamp(2024, 1, 2, 3, 4, 5.5)
make_timestamp(x * 1000000)
microsecond(ts)
millisecond(ts)
minute(ts)
monthname(day)
quarter(day)
strftime(day, '%Y%m')
strftime('%d/%m/%Y', ts)
strptime('2024-03-01 10', '%Y-%m-%d %H')
time_bucket(INTERVAL '5 minutes', ts)
time_bucket(INTERVAL 1 MONTH, day)
time_bucket(INTERVAL '6 months', day)
time_bucket(INTERVAL '1 week', day, DATE '2024-01-05')
to_days(x)
to_hours(x)
to_microseconds(x)
to_milliseconds(x)
to_quarters(x)
to_weeks(x)
to_years(x)
try_strptime(k, '%Y')
ts::DATE
ts::TIME
ts::TIME BETWEEN TIME '09:30' AND TIME '16:00'
week(day)
weekday(day)
weekofyear(day)
year(day)
yearweek(day)

-- Text
ascii(k)
chr(64 + x::INT)
concat(k, x)
concat_ws('-', k, x, NULL)
contains(name, 'co')
ends_with(name, 'Inc')
format('{}:{}', k, x)
format('{:.2f}', y)
format('{:>5}', k)
format('{:,}', x * 100000)
hash(k) = hash('a')
hash(k, x) % 1
instr(name, 'o')
k || x
k ILIKE 'A'
k[1]
lcase(name)
left(name, 3)
len(name)
length(name)
levenshtein(name, 'Acme')
lower(name)
lpad(k, 3, '0')
ltrim(name, 'A')
md5(k)
name[2:4]
name[:3]
name[-3:]
name ^@ 'A'
name ~ 'A.*'
name GLOB 'A*'
name LIKE '%Inc'
name SIMILAR TO 'A.*'
name.lower()
name.upper().left(2)
position('o' IN name)
prefix(name, 'A')
printf('%s-%03d', k, x)
printf('%.1f%%', y)
regexp_extract(name, '(\w+) (\w+)', 2)
regexp_extract_all(name, '[A-Z]')
regexp_full_match(name, 'A.*')
regexp_matches(name, 'co', 'i')
regexp_replace(name, '[aeiou]', '', 'g')
regexp_split_to_array(name, '\s+')
repeat(k, 2)
replace(name, ' ', '_')
reverse(name)
right(name, 3)
rpad(k, 3, '.')
split(name, ' ')
split_part(name, ' ', 1)
starts_with(name, 'A')
str_split(name, ' ')
string_split(name, ' ')[1]
strlen(name)
strpos(name, 'e')
substr(name, 2, 3)
substring(name FROM 2 FOR 3)
suffix(name, 'Inc')
translate(name, 'ae', 'AE')
trim(name)
ucase(name)
unicode(name)
upper(name)

-- Conditions and casts
CASE k WHEN 'a' THEN 1 ELSE 0 END
coalesce(y, 0)
if(x > 3, 'big', 'small')
ifnull(y, 0)
nullif(x, 4)
try(k::INT)
try(ln(x - 4))
TRY_CAST(name AS DOUBLE) IS NULL
typeof(x)
x::VARCHAR
y IS DISTINCT FROM 1.5
y IS NOT NULL
y ISNULL
y NOTNULL

-- Lists and structs
[x, 2, 3][2:3]
[x, 2, 3][-1]
[v * 2 FOR v IN [x, 1] IF v > 1]
{'a': x, 'b': k}
{'a': x}.a
array_length([x, 1])
array_to_string([k, 'z'], '-')
flatten([[x], [1]])
generate_series(1, x % 3)
len([x, 1])
list_aggregate([x, 1], 'sum')
list_append([x], 1)
list_avg([x, 1])
list_concat([x], [1])
list_contains([x, 1], 4)
list_cosine_similarity([x, 1], [1.0, 2.0])
list_dot_product([x, 1], [1.0, 2.0])
list_filter([x, 1], lambda v: v > 1)
list_first([x, 1])
list_has_any([x, 1], [4])
list_last([x, 1])
list_max([x, 3])
list_min([x, 3])
list_position([1, x], 4)
list_reverse([x, 1])
list_reverse_sort([x, 3])
list_slice([x, 1, 2], 1, 2)
list_sort([x, 3])
list_sum([x, 1])
list_transform([x], lambda v: v + 1)
list_unique([x, 1])
list_value(x, 1)
range(x % 3)
struct_extract({'a': x}, 'a')
struct_pack(a := x).a

-- JSON
doc ->> 'a'
doc ->> '$.b.c'
doc -> 'b' ->> 'c'
doc -> 'b'
(doc ->> 'a')::INT
doc::JSON ->> 'a'
json_array_length(doc, '$.list')
json_exists(doc, '$.b')
json_extract(doc, '$.list[0]')
json_extract(doc, '$.list[#-1]')
json_extract_string(doc, '$.b.c')
json_extract_string(doc, '/b/c')
json_keys(doc)
json_object('k', k, 'x', x)
json_array(k, x)
json_type(doc, '$.b')
json_valid(doc)
json_valid(name)
to_json([x, 1])
to_json({'a': k})

-- Queries
FROM 't.csv'
FROM 't.csv' SELECT k
SELECT * EXCLUDE (doc, name) REPLACE (x * 2 AS x) FROM 't.csv'
SELECT * RENAME (k AS key) FROM 't.csv'
SELECT max(COLUMNS('^[xy]$')) FROM 't.csv'
SELECT COLUMNS(['k', 'x']) FROM 't.csv'
SELECT double: x * 2 FROM 't.csv'
SELECT k, x, FROM 't.csv'
SELECT k, sum(x) FROM 't.csv' GROUP BY ALL ORDER BY ALL
SELECT k, sum(x) FROM 't.csv' GROUP BY ROLLUP (k)
SELECT k, sum(x) AS total FROM 't.csv' GROUP BY 1 HAVING total > 15
SELECT DISTINCT ON (k) k, x FROM 't.csv' ORDER BY k, day DESC
SELECT x FROM 't.csv' QUALIFY row_number() OVER (PARTITION BY k ORDER BY day DESC) = 1
SELECT x FROM 't.csv' ORDER BY y DESC NULLS FIRST LIMIT 2 OFFSET 1
SELECT rank() OVER (month ORDER BY x) FROM 't.csv' WINDOW month AS (PARTITION BY month(day))
SELECT x FROM 't.csv' ORDER BY x FETCH FIRST 2 ROWS ONLY
SELECT x FROM 't.csv' ORDER BY x LIMIT 50%
SELECT x FROM 't.csv' WHERE x > ALL (SELECT x FROM 't.csv' WHERE k = 'a')
SELECT x FROM 't.csv' a WHERE y > (SELECT avg(y) FROM 't.csv' b WHERE b.k = a.k)
SELECT x FROM 't.csv' WHERE (k, x) IN (('a', 1), ('b', 2))
SELECT a.x, b.x FROM 't.csv' a JOIN 't.csv' b ON b.x = (SELECT max(x) FROM 't.csv' c WHERE c.k = a.k)
SELECT a.x, b.x FROM 't.csv' a LEFT JOIN 't.csv' b ON b.k = a.k AND b.day = (SELECT max(day) FROM 't.csv' c WHERE c.k = a.k AND c.day < a.day)
SELECT a.x, b.x FROM 't.csv' a ASOF JOIN 't.csv' b ON a.k = b.k AND a.day > b.day
SELECT a.x, b.x FROM 't.csv' a ASOF RIGHT JOIN 't.csv' b ON a.k = b.k AND a.day > b.day
SELECT a.x, b.x FROM 't.csv' a ASOF FULL JOIN 't.csv' b ON a.k = b.k AND a.day > b.day
SELECT a.x FROM 't.csv' a ASOF SEMI JOIN 't.csv' b ON a.k = b.k AND a.day > b.day
SELECT a.x FROM 't.csv' a ASOF ANTI JOIN 't.csv' b ON a.k = b.k AND a.day > b.day
SELECT x FROM 't.csv' a ANTI JOIN (VALUES ('a')) v(k) USING (k)
SELECT k, u FROM 't.csv', unnest([x, x + 1]) v(u)
SELECT k, word FROM 't.csv' CROSS JOIN LATERAL unnest(string_split(name, ' ')) w(word)
SELECT unnest([x, 1]) FROM 't.csv'
SELECT unnest(generate_series(day, day + 2, INTERVAL 1 DAY)) FROM 't.csv'
SELECT d FROM 't.csv', generate_series(day, day + 2, INTERVAL 1 DAY) g(d)
SELECT i FROM 't.csv', range(x % 3) g(i)
FROM generate_series(DATE '2024-01-01', DATE '2024-03-01', INTERVAL 1 MONTH)
FROM range(TIMESTAMP '2024-01-01', TIMESTAMP '2024-01-01 03:00', INTERVAL 1 HOUR)
SELECT generate_series FROM generate_series(1, 3)
SELECT range FROM range(3)
FROM generate_series((SELECT min(x) FROM 't.csv'), 3)
FROM generate_series((SELECT max(day) FROM 't.csv'), DATE '2024-07-06', INTERVAL 1 DAY)
PIVOT 't.csv' ON k USING sum(x) GROUP BY name
UNPIVOT (SELECT k, x, x + 1 AS z FROM 't.csv') ON x, z
SELECT k FROM 't.csv' EXCEPT SELECT 'a'
SELECT k FROM 't.csv' UNION ALL BY NAME SELECT 1 AS z
WITH RECURSIVE n(i) AS (SELECT 1 UNION ALL SELECT i + 1 FROM n WHERE i < 3) FROM n
WITH m AS MATERIALIZED (FROM 't.csv') SELECT count(*) FROM m
VALUES (1, 'a'), (2, 'b')
SELECT column_name, column_type FROM (DESCRIBE SELECT x, day FROM 't.csv')
SELECT column_name, min, max, count, null_percentage::DOUBLE FROM (SUMMARIZE SELECT k, x, day FROM 't.csv')
SELECT count(*) FROM 't.csv' USING SAMPLE 3
SELECT count(*) FROM (FROM 't.csv' USING SAMPLE 3 ROWS)
SELECT count(*) FROM (SELECT * FROM 't.csv' USING SAMPLE 100%)
SELECT count(*) FROM (FROM 't.csv' USING SAMPLE 100 PERCENT (bernoulli, 1))
SELECT count(*) FROM 't.csv' TABLESAMPLE reservoir(2 ROWS) REPEATABLE (7)

-- Statements
CREATE TEMP TABLE kept AS FROM 't.csv' WHERE k = 'a'; SELECT sum(x) FROM kept
CREATE OR REPLACE TEMPORARY TABLE kept AS SELECT 1 AS one; DROP TABLE kept; SELECT 2
CREATE TEMP VIEW v AS FROM 't.csv'; SELECT count(*) FROM v
CREATE MACRO ret(a, b) AS a / b - 1; SELECT ret(x, 2) FROM 't.csv'
SET VARIABLE start = DATE '2024-02-01'; SELECT x FROM 't.csv' WHERE day > getvariable('start')
SET VARIABLE top = (SELECT max(x) FROM 't.csv'); SELECT getvariable('top')
SET VARIABLE path = 't.csv'; SELECT count(*) FROM read_csv(getvariable('path'))
SET VARIABLE n = 1; RESET VARIABLE n; SELECT getvariable('n') IS NULL

-- Files
SELECT count(*) FROM read_csv(['t.csv', 'u.csv'])
SELECT count(*) FROM read_csv('*.csv', union_by_name = true)
SELECT filename, x FROM read_csv('t.csv', filename = true)
SELECT filename, x FROM read_csv(['u.csv', 't.csv'], filename = true)
SELECT k FROM read_csv('t.csv', nullstr = 'a')
SELECT x FROM read_csv('t.csv', nullstr = ['4', '9', ''])
SELECT x FROM read_csv('t.csv', header = true, delim = ',')
SELECT x FROM read_csv('t.csv', all_varchar = true)
SELECT x FROM read_csv('t.csv', types = {'x': 'DOUBLE'})
SELECT x FROM read_csv_auto('t.csv', sample_size = -1)
COPY (SELECT k, x FROM 't.csv') TO 'out.txt' (FORMAT csv, DELIMITER '|'); FROM read_csv('out.txt', delim = '|')
COPY (SELECT k, x FROM 't.csv') TO 'out.txt' (FORMAT csv, HEADER false); SELECT count(*) FROM read_csv('out.txt', header = false)
COPY (FROM 't.csv') TO 'out.parquet' (FORMAT parquet, COMPRESSION zstd); SELECT x FROM 'out.parquet'
COPY (FROM 't.csv') TO 'parts' (FORMAT parquet, PARTITION_BY (k)); SELECT k, x FROM read_parquet('parts/*/*.parquet')
COPY (FROM 't.csv') TO 'out.json'; SELECT x FROM read_json('out.json')

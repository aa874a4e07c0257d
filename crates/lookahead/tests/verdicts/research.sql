-- Queries that are point in time, as researchers write them. `check` must prove 19 in 20.

-- Returns and moving statistics
SELECT tic, date, close / lag(close) OVER (PARTITION BY tic ORDER BY date) - 1 AS ret FROM prices;
SELECT tic, date, ln(close) - ln(lag(close, 5) OVER (PARTITION BY tic ORDER BY date)) AS ret FROM prices;
SELECT tic, date, lag(close, 2) OVER (PARTITION BY tic ORDER BY date) / lag(close, 12) OVER (PARTITION BY tic ORDER BY
  date) - 1 AS momentum FROM prices;
SELECT tic, date, avg(close) OVER (PARTITION BY tic ORDER BY date ROWS 4 PRECEDING) > avg(close) OVER (PARTITION BY
  tic ORDER BY date ROWS 19 PRECEDING) AS crossed FROM prices;
SELECT tic, date, (close - avg(close) OVER (PARTITION BY tic ORDER BY date ROWS 19 PRECEDING)) / stddev(close) OVER
  (PARTITION BY tic ORDER BY date ROWS 19 PRECEDING) AS z FROM prices;
SELECT tic, date, close / max(close) OVER (PARTITION BY tic ORDER BY date) - 1 AS drawdown FROM prices;
SELECT tic, date, max(close) OVER (PARTITION BY tic ORDER BY date ROWS 19 PRECEDING) - min(close) OVER (PARTITION BY
  tic ORDER BY date ROWS 19 PRECEDING) AS channel FROM prices;
SELECT tic, date, sum(close * volume) OVER (PARTITION BY tic ORDER BY date ROWS 4 PRECEDING) / sum(volume) OVER
  (PARTITION BY tic ORDER BY date ROWS 4 PRECEDING) AS vwap FROM prices;
SELECT tic, date, median(volume) OVER (PARTITION BY tic ORDER BY date ROWS 19 PRECEDING) AS usual FROM prices;
SELECT tic, date, quantile_cont(close, 0.05) OVER (PARTITION BY tic ORDER BY date ROWS 19 PRECEDING) AS floor FROM
  prices;
SELECT tic, date, corr(close, volume) OVER (PARTITION BY tic ORDER BY date ROWS 19 PRECEDING) AS c FROM prices;
SELECT tic, date, regr_slope(close, volume) OVER (PARTITION BY tic ORDER BY date ROWS 19 PRECEDING) AS slope FROM
  prices;
SELECT tic, date, skewness(close) OVER (PARTITION BY tic ORDER BY date ROWS 19 PRECEDING) AS skew, kurtosis(close)
  OVER (PARTITION BY tic ORDER BY date ROWS 19 PRECEDING) AS tails FROM prices;
SELECT tic, date, mad(close) OVER (PARTITION BY tic ORDER BY date ROWS 4 PRECEDING) AS spread FROM prices;
SELECT tic, date, ewma(close, 0.15) OVER (PARTITION BY tic ORDER BY date) - ewma(close, 0.07) OVER (PARTITION BY tic
  ORDER BY date) AS macd FROM prices;
SELECT tic, date, ewm_std(close, 0.06) OVER (PARTITION BY tic ORDER BY date) AS risk FROM prices;
SELECT tic, ts, ewma(size, INTERVAL '2 days') OVER (PARTITION BY tic ORDER BY ts) AS typical FROM trades;
SELECT tic, date, arg_max(date, close) OVER (PARTITION BY tic ORDER BY date ROWS 19 PRECEDING) AS peak FROM prices;
SELECT tic, date, count(*) OVER (PARTITION BY tic ORDER BY date) AS age FROM prices;
SELECT tic, date, close / first_value(close) OVER (PARTITION BY tic ORDER BY date) AS growth FROM prices;
SELECT tic, date, last_value(nullif(volume % 3, 0) IGNORE NULLS) OVER (PARTITION BY tic ORDER BY date) AS carried FROM
  prices;
SELECT tic, date, avg(close) OVER (PARTITION BY tic ORDER BY date RANGE INTERVAL 1 MONTH PRECEDING) AS mean FROM
  prices;
SELECT tic, date, volume / avg(volume) OVER (PARTITION BY tic ORDER BY date ROWS BETWEEN 10 PRECEDING AND 1 PRECEDING)
  AS surge FROM prices;
SELECT tic, date, sum(volume) OVER (PARTITION BY tic, date_trunc('month', date) ORDER BY date) AS month_to_date FROM
  prices;
SELECT tic, date, close / first_value(close) OVER (PARTITION BY tic, year(date) ORDER BY date) AS year_to_date FROM
  prices;
SELECT tic, date, avg(close) OVER (PARTITION BY tic, dayofweek(date) ORDER BY date) AS seasonal FROM prices;
SELECT tic, date, date - lag(date) OVER (PARTITION BY tic ORDER BY date) AS gap FROM prices;
SELECT tic, date, bool_and(close > 10) OVER (PARTITION BY tic ORDER BY date ROWS 4 PRECEDING) AS is_liquid FROM
  prices;
WITH r AS (SELECT *, close / lag(close) OVER (PARTITION BY tic ORDER BY date) - 1 AS ret FROM prices) SELECT tic,
  date, stddev(ret) OVER (PARTITION BY tic ORDER BY date ROWS 19 PRECEDING) * sqrt(252) AS volatility FROM r;
WITH r AS (SELECT *, close / lag(close) OVER (PARTITION BY tic ORDER BY date) - 1 AS ret FROM prices) SELECT tic,
  date, product(1 + ret) OVER (PARTITION BY tic ORDER BY date) AS wealth FROM r;
WITH r AS (SELECT *, close / lag(close) OVER (PARTITION BY tic ORDER BY date) - 1 AS ret FROM prices) SELECT tic,
  date, avg(greatest(ret, 0)) OVER (PARTITION BY tic ORDER BY date ROWS 4 PRECEDING) / avg(abs(ret)) OVER (PARTITION BY
  tic ORDER BY date ROWS 4 PRECEDING) AS rsi FROM r;
WITH r AS (SELECT *, close / lag(close) OVER (PARTITION BY tic ORDER BY date) - 1 AS ret FROM prices) SELECT tic,
  date, avg(abs(ret) / (close * volume)) OVER (PARTITION BY tic ORDER BY date ROWS 19 PRECEDING) AS illiquidity FROM r;
WITH r AS (SELECT *, close / lag(close) OVER (PARTITION BY tic ORDER BY date) - 1 AS ret FROM prices) SELECT tic,
  date, sum(sign(ret) * volume) OVER (PARTITION BY tic ORDER BY date) AS balance FROM r;
WITH r AS (SELECT *, close / lag(close) OVER (PARTITION BY tic ORDER BY date) - 1 AS ret FROM prices), s AS (SELECT *,
  count(*) FILTER (WHERE ret < 0) OVER (PARTITION BY tic ORDER BY date) AS spell FROM r) SELECT tic, date, row_number()
  OVER (PARTITION BY tic, spell ORDER BY date) AS streak FROM s;
SELECT tic, date FROM prices QUALIFY close = max(close) OVER (PARTITION BY tic ORDER BY date ROWS 19 PRECEDING);

-- Cross sections
SELECT tic, date, percent_rank() OVER (PARTITION BY date ORDER BY close) AS score FROM prices;
SELECT tic, date, ntile(2) OVER (PARTITION BY date ORDER BY volume) AS half FROM prices;
SELECT tic, date, (close - avg(close) OVER (PARTITION BY date)) / stddev(close) OVER (PARTITION BY date) AS z FROM
  prices;
SELECT tic, date, least(close, quantile_cont(close, 0.99) OVER (PARTITION BY date)) AS winsorized FROM prices;
SELECT tic, date, volume / sum(volume) OVER (PARTITION BY date) AS weight FROM prices;
SELECT tic, date, close - median(close) OVER (PARTITION BY date, sector) AS neutral FROM prices JOIN sectors USING
  (tic);
SELECT tic, date, close - regr_slope(close, volume) OVER (PARTITION BY date) * volume AS residual FROM prices;
SELECT tic, date FROM prices QUALIFY row_number() OVER (PARTITION BY date ORDER BY volume DESC) <= 2;
WITH r AS (SELECT *, close / lag(close) OVER (PARTITION BY tic ORDER BY date) - 1 AS ret FROM prices) SELECT date,
  avg(ret) AS market, stddev(ret) AS dispersion FROM r GROUP BY date;
WITH r AS (SELECT *, close / lag(close) OVER (PARTITION BY tic ORDER BY date) - 1 AS ret FROM prices) SELECT date,
  weighted_avg(ret, volume) AS market FROM r GROUP BY ALL;
WITH r AS (SELECT *, close / lag(close) OVER (PARTITION BY tic ORDER BY date) - 1 AS ret FROM prices) SELECT date,
  count_if(ret > 0) / count(*) AS breadth FROM r GROUP BY 1;
WITH r AS (SELECT *, close / lag(close) OVER (PARTITION BY tic ORDER BY date) - 1 AS ret FROM prices), m AS (SELECT
  date, avg(ret) AS market FROM r GROUP BY date) SELECT tic, date, regr_slope(ret, market) OVER (PARTITION BY tic ORDER
  BY date ROWS 19 PRECEDING) AS beta FROM r JOIN m USING (date);
WITH r AS (SELECT *, close / lag(close) OVER (PARTITION BY tic ORDER BY date) - 1 AS ret FROM prices), m AS (SELECT
  date, avg(ret) AS market FROM r GROUP BY date) SELECT r.tic, r.date, ret - market AS excess FROM r LEFT JOIN m ON
  m.date = r.date;
WITH r AS (SELECT *, close / lag(close) OVER (PARTITION BY tic ORDER BY date) - 1 AS ret FROM prices), m AS (SELECT
  date, avg(ret) AS market FROM r GROUP BY date) SELECT date, exp(sum(ln(1 + market)) OVER (ORDER BY date)) AS level
  FROM m;
WITH r AS (SELECT *, close / lag(close) OVER (PARTITION BY tic ORDER BY date) - 1 AS ret FROM prices), s AS (SELECT *,
  lag(ret) OVER (PARTITION BY tic ORDER BY date) AS signal FROM r) SELECT date, corr(signal, ret) AS ic FROM s GROUP BY
  date;
WITH r AS (SELECT *, close / lag(close) OVER (PARTITION BY tic ORDER BY date) - 1 AS ret FROM prices), s AS (SELECT *,
  ntile(2) OVER (PARTITION BY date ORDER BY ret) AS side FROM r), h AS (SELECT *, lag(side) OVER (PARTITION BY tic ORDER
  BY date) AS held FROM s) SELECT date, avg(ret) FILTER (held = 2) - avg(ret) FILTER (held = 1) AS spread FROM h GROUP
  BY date;
WITH w AS (SELECT tic, date, volume / sum(volume) OVER (PARTITION BY date) AS weight FROM prices), c AS (SELECT date,
  abs(weight - lag(weight) OVER (PARTITION BY tic ORDER BY date)) AS change FROM w) SELECT date, sum(change) AS turnover
  FROM c GROUP BY date;
SELECT date, sector, sum(volume) AS volume FROM prices JOIN sectors USING (tic) GROUP BY date, sector HAVING count(*)
  > 0;
SELECT date, arg_max(tic, volume) AS leader FROM prices GROUP BY date;
SELECT a.date, a.close - b.close AS spread FROM prices a JOIN prices b ON a.date = b.date WHERE a.tic = 'A' AND b.tic
  = 'B';
SELECT a.tic, a.date, avg(b.close) AS peers FROM prices a JOIN prices b ON a.date = b.date AND a.tic <> b.tic GROUP BY
  a.tic, a.date;
SELECT tic, date FROM prices p WHERE close > (SELECT avg(close) FROM prices q WHERE q.date = p.date);
SELECT * FROM (SELECT tic, date, close FROM prices) PIVOT (max(close) FOR tic IN ('A', 'B'));
SELECT date, name, value FROM prices UNPIVOT (value FOR name IN (close, volume));

-- Fundamentals
SELECT p.tic, date, close / eps AS multiple FROM prices p ASOF JOIN filings f USING (tic);
SELECT p.tic, date, eps FROM prices p ASOF LEFT JOIN filings f ON p.tic = f.tic AND date > filed;
SELECT p.tic, date, eps FROM prices p ASOF LEFT JOIN filings f ON p.tic = f.tic AND date >= filed + 2;
SELECT p.tic, date, eps FROM prices p ASOF LEFT JOIN filings f ON p.tic = f.tic AND date - INTERVAL 1 WEEK >= filed;
SELECT p.tic, date, eps FROM prices p ASOF LEFT JOIN filings f ON p.tic = f.tic AND date >= filed MAX AGE INTERVAL
  '20 days';
SELECT p.tic, date, eps FROM prices p ASOF LEFT JOIN filings f ON p.tic = f.tic AND date >= filed AND eps IS NOT NULL;
SELECT p.tic, date, eps FROM prices p ASOF LEFT JOIN filings f ON p.tic = f.tic AND date >= greatest(filed, period +
  10) AND filed IS NOT NULL LATEST BY period;
SELECT p.tic, date, eps FROM prices p ASOF LEFT JOIN filings f ON p.tic = f.tic AND date >= last_day(filed);
SELECT p.tic, date, eps FROM prices p ASOF LEFT JOIN filings f ON p.tic = f.tic AND date_trunc('month', date) > filed;
SELECT p.tic, date, eps FROM prices p ASOF LEFT JOIN filings f ON p.tic = f.tic AND date >= add_business_days(filed,
  1);
SELECT p.tic, date, eps FROM prices p ASOF LEFT JOIN filings f ON p.tic = f.tic AND add_business_days(date, -2) >=
  filed;
SELECT p.tic, date, eps FROM prices p ASOF LEFT JOIN lagged f USING (tic);
SELECT p.tic, date, eps FROM prices p ASOF LEFT JOIN amended f USING (tic);
SELECT p.tic, date, date - filed AS staleness FROM prices p ASOF LEFT JOIN filings f USING (tic);
SELECT p.tic, date, rank() OVER (PARTITION BY date ORDER BY eps / close) AS value FROM prices p ASOF JOIN filings f
  USING (tic);
SELECT date, median(close / eps) AS multiple FROM prices p ASOF JOIN filings f USING (tic) GROUP BY date;
SELECT p.tic, date, eps - lag(eps) OVER (PARTITION BY p.tic ORDER BY date) AS change FROM prices p ASOF JOIN filings f
  USING (tic);
SELECT p.tic, date, f.eps - y.eps AS growth FROM prices p ASOF JOIN filings f USING (tic) ASOF LEFT JOIN filings y ON
  y.tic = p.tic AND y.period = f.period - 28;
SELECT tic, date FROM prices p ASOF SEMI JOIN filings f USING (tic);
SELECT tic, date FROM prices p ASOF ANTI JOIN filings f ON p.tic = f.tic WITHIN INTERVAL '3 days';
SELECT f.tic, filed, close AS before FROM filings f ASOF LEFT JOIN prices p ON f.tic = p.tic AND filed > date;
SELECT f.tic, filed, close AS at_period_end FROM filings f ASOF LEFT JOIN prices p ON f.tic = p.tic AND least(period,
  filed) >= date;
SELECT tic, filed, eps - lag(eps) OVER (PARTITION BY tic, period ORDER BY filed) AS revision FROM filings;
SELECT tic, filed, eps - first_value(eps) OVER (PARTITION BY tic, period ORDER BY filed) AS revised_by FROM filings;
SELECT tic, filed, eps FROM filings QUALIFY row_number() OVER (PARTITION BY tic, period ORDER BY filed) = 1;
SELECT tic, filed, eps FROM filings QUALIFY row_number() OVER (PARTITION BY tic, period ORDER BY filed) = 2;
SELECT tic, filed, eps FROM filings QUALIFY filed = min(filed) OVER (PARTITION BY tic, period);
SELECT DISTINCT ON (tic, period) tic, filed, eps FROM filings ORDER BY tic, period, filed;
SELECT tic, period, min(filed) AS t, first(eps ORDER BY filed) AS eps FROM filings GROUP BY tic, period;
SELECT tic, period, min(filed) AS t, arg_min(period, filed) AS again FROM filings GROUP BY tic, period;
SELECT tic, filed, eps FROM filings f WHERE NOT EXISTS (FROM filings e WHERE e.tic = f.tic AND e.period = f.period AND
  e.filed < f.filed);
SELECT tic, filed, eps FROM filings f WHERE filed = (SELECT min(filed) FROM filings e WHERE e.tic = f.tic AND e.period
  = f.period);
SELECT tic, filed, eps FROM filings QUALIFY period = max(period) OVER (PARTITION BY tic ORDER BY filed);
WITH first AS (FROM filings QUALIFY row_number() OVER (PARTITION BY tic, period ORDER BY filed) = 1) SELECT p.tic,
  date, eps FROM prices p ASOF LEFT JOIN first f USING (tic);
SELECT tic, filed, avg(filed - period) OVER (PARTITION BY tic ORDER BY filed) AS usual_lag FROM filings;
SELECT filed, count(*) AS filings FROM filings GROUP BY filed;
SELECT tic, date, (SELECT sum(eps) FROM filings FOR SYSTEM_TIME AS OF p.date f WHERE f.tic = p.tic AND period > p.date
  - 28) AS trailing FROM prices p;
SELECT p.tic, date, total FROM prices p, LATERAL (SELECT sum(eps) AS total FROM (FROM filings FOR SYSTEM_TIME AS OF
  p.date f WHERE f.tic = p.tic ORDER BY period DESC LIMIT 4));
SELECT tic, date, total FROM prices p, recent(p.tic, p.date);
SELECT tic, date, (SELECT eps FROM filings f WHERE f.tic = p.tic AND filed <= date ORDER BY period DESC, filed DESC
  LIMIT 1) AS eps FROM prices p;
SELECT tic, date, (SELECT max(filed) FROM filings f WHERE f.tic = p.tic AND filed < date) AS last_filed FROM prices p;
SELECT tic, date, (SELECT count(DISTINCT period) FROM filings f WHERE f.tic = p.tic AND filed <= date) AS history FROM
  prices p;
SELECT p.tic, date, arg_max(eps, filed) AS eps FROM prices p JOIN filings f ON p.tic = f.tic AND filed <= date GROUP
  BY p.tic, date;
SELECT p.tic, date, eps FROM prices p JOIN filings f ON p.tic = f.tic AND filed <= date QUALIFY row_number() OVER
  (PARTITION BY p.tic, date ORDER BY period DESC, filed DESC, close) = 1;
SELECT p.tic, date, eps FROM prices p, filings f WHERE p.tic = f.tic AND date - filed BETWEEN 0 AND 5;
SELECT p.tic, date, eps FROM prices p JOIN filings f ON p.tic = f.tic AND date BETWEEN filed AND filed + 3;
SELECT p.tic, date, eps FROM prices p JOIN filings f ON p.tic = f.tic AND date_diff('day', filed, date) BETWEEN 1 AND
  5;
SELECT p.tic, date, eps FROM prices p JOIN filings f ON p.tic = f.tic AND date = filed + 1;
SELECT p.tic, date, eps FROM prices p JOIN filings f ON p.tic = f.tic AND date_trunc('month', filed) <
  date_trunc('month', date);
SELECT p.tic, date, eps FROM prices p JOIN filings f ON p.tic = f.tic AND date_diff('month', filed, date) = 1;
SELECT p.tic, date, eps FROM prices p JOIN filings f ON p.tic = f.tic AND year(filed) < year(date) UNION ALL SELECT
  tic, date, close FROM prices;
SELECT tic, date, EXISTS (FROM filings f WHERE f.tic = p.tic AND filed BETWEEN date - 2 AND date) AS has_news FROM
  prices p;
SELECT p.tic, date, f.filed IS NOT NULL AS is_announcement FROM prices p LEFT JOIN filings f ON p.tic = f.tic AND
  filed = date;

-- Universes and validity ranges
SELECT tic, min(date) AS t FROM prices GROUP BY tic;
SELECT tic, date, date - min(date) OVER (PARTITION BY tic) AS listed_for FROM prices;
SELECT tic, date FROM prices QUALIFY date >= min(date) OVER (PARTITION BY tic) + 20;
WITH listed AS (SELECT tic, min(date) AS since FROM prices GROUP BY tic) SELECT p.tic, date FROM prices p JOIN listed
  l ON p.tic = l.tic AND date >= since + 10;
WITH listed AS (SELECT tic, min(filed) AS since FROM filings GROUP BY tic) SELECT p.tic, date, since FROM prices p
  LEFT JOIN listed l ON p.tic = l.tic AND since <= date;
SELECT tic, date FROM prices QUALIFY count(*) OVER (PARTITION BY tic ORDER BY date) >= 10 AND min(close) OVER
  (PARTITION BY tic ORDER BY date ROWS 4 PRECEDING) > 5;
SELECT tic, date FROM prices p WHERE tic IN (SELECT tic FROM filings WHERE filed <= p.date);
SELECT tic, date FROM prices p WHERE NOT EXISTS (FROM filings f WHERE f.tic = p.tic AND gone AND filed BETWEEN date -
  7 AND date);
SELECT tic, date FROM prices p SEMI JOIN filings f ON p.tic = f.tic AND filed <= date AND filed > date - 10;
SELECT tic, date FROM prices p ANTI JOIN filings f ON p.tic = f.tic AND filed <= date AND eps < 0;
SELECT tic, date FROM prices WHERE tic IN (SELECT tic FROM sectors WHERE sector = 'S0');
WITH v AS (SELECT *, lead(filed) OVER (PARTITION BY tic ORDER BY filed) AS until FROM filings) SELECT p.tic, date, eps
  FROM prices p JOIN v ON p.tic = v.tic AND date >= filed AND (date < until OR until IS NULL);
WITH v AS (SELECT *, lead(filed) OVER (PARTITION BY tic ORDER BY filed) AS until FROM filings) SELECT p.tic, date, eps
  FROM prices p LEFT JOIN v ON p.tic = v.tic AND date >= filed AND date < coalesce(until, DATE '9999-12-31');
WITH v AS (SELECT *, lead(filed) OVER (PARTITION BY tic ORDER BY filed) AS until FROM filings) SELECT p.tic, date, eps
  FROM prices p JOIN v ON p.tic = v.tic AND date >= filed AND date < coalesce(until, 'infinity'::DATE);
WITH v AS (SELECT *, lead(filed, 1, DATE '9999-12-31') OVER (PARTITION BY tic ORDER BY filed) AS until FROM filings)
  SELECT p.tic, date, eps FROM prices p JOIN v ON p.tic = v.tic WHERE filed <= date AND date < until;
SELECT date, count(DISTINCT tic) AS names FROM prices GROUP BY date;
WITH days AS (SELECT DISTINCT date FROM prices) SELECT date, s.tic, eps FROM days CROSS JOIN sectors s ASOF LEFT JOIN
  filings f ON s.tic = f.tic AND date >= filed;
WITH days AS (SELECT DISTINCT date FROM prices) SELECT date, (SELECT count(DISTINCT tic) FROM filings WHERE filed <=
  date) AS covered FROM days;

-- Resampling
SELECT tic, last_day(date) AS t, sum(volume) AS volume FROM prices GROUP BY ALL;
SELECT tic, last_day(date) AS t, last(close ORDER BY date) AS close FROM prices GROUP BY ALL;
SELECT tic, date_trunc('month', date) + INTERVAL 1 MONTH AS t, avg(close) AS mean FROM prices GROUP BY ALL;
SELECT tic, date_trunc('week', date)::DATE + 6 AS t, max(close) AS high FROM prices GROUP BY ALL;
SELECT tic, (date_trunc('quarter', date) + INTERVAL 3 MONTH)::DATE - 1 AS t, count(*) AS days FROM prices GROUP
  BY ALL UNION ALL SELECT tic, date, 0 FROM prices;
WITH m AS (SELECT tic, last_day(date) AS t, arg_max(close, date) AS close FROM prices GROUP BY ALL) SELECT tic, t,
  close / lag(close) OVER (PARTITION BY tic ORDER BY t) - 1 AS ret FROM m;
WITH m AS (SELECT tic, last_day(date) AS month, sum(volume) AS total FROM prices GROUP BY ALL) SELECT p.tic, date,
  total FROM prices p ASOF LEFT JOIN m ON p.tic = m.tic AND date >= month;
WITH m AS (SELECT tic, date_trunc('month', date) AS month, avg(close) AS mean FROM prices GROUP BY ALL) SELECT p.tic,
  date, mean FROM prices p LEFT JOIN m ON p.tic = m.tic AND month = date_trunc('month', date) - INTERVAL 1 MONTH;
WITH w AS (SELECT tic, date_trunc('week', date) AS week, stddev(close) AS risk FROM prices GROUP BY ALL) SELECT p.tic,
  date, risk FROM prices p ASOF LEFT JOIN w ON p.tic = w.tic AND date_trunc('week', date) > week;
WITH w AS (SELECT tic, date_trunc('week', date) AS week, sum(volume) AS total FROM prices GROUP BY ALL) SELECT p.tic,
  date, total FROM prices p JOIN w ON p.tic = w.tic AND week + INTERVAL 7 DAY <= date;
WITH m AS (SELECT tic, last_day(date) AS t, arg_max(close, date) AS close FROM prices GROUP BY ALL) SELECT m.tic, t,
  close / eps AS multiple FROM m ASOF JOIN filings f ON m.tic = f.tic AND t >= filed;
SELECT tic, date, close FROM prices WHERE date = last_day(date);
SELECT tic, date, close FROM prices WHERE isodow(date) = 5;
SELECT tic, date, close FROM prices QUALIFY row_number() OVER (PARTITION BY tic, date_trunc('month', date) ORDER BY
  date) = 1;
SELECT tic, date FROM prices QUALIFY month(date) <> month(lag(date) OVER (PARTITION BY tic ORDER BY date));
SELECT tic, date FROM prices WHERE month(add_business_days(date, 1)) <> month(date);
SELECT d::DATE AS t, close FROM generate_series(DATE '2024-01-20', DATE '2024-03-01', INTERVAL 1 DAY) g(d) ASOF LEFT
  JOIN (FROM prices WHERE tic = 'A') p ON d::DATE >= date;
SELECT d::DATE AS t, s.tic, eps FROM range(DATE '2024-01-20', DATE '2024-03-20', INTERVAL 1 WEEK) g(d) CROSS JOIN
  sectors s ASOF LEFT JOIN filings f ON s.tic = f.tic AND d::DATE >= filed;
SELECT d::DATE AS t, count(date) AS rows FROM generate_series(DATE '2024-01-20', DATE '2024-03-01', INTERVAL 1 DAY)
  g(d) LEFT JOIN prices ON date = d::DATE GROUP BY ALL;
SELECT add_business_days(date, 1) AS t, tic, close AS signal FROM prices;
SELECT date + 1 AS t, tic, rank() OVER (PARTITION BY date ORDER BY close) AS position FROM prices;

-- Trades and events
SELECT tic, time_bucket(INTERVAL '6 hours', ts) + INTERVAL '6 hours' AS t, first(size ORDER BY ts) AS open, max(size)
  AS high FROM trades GROUP BY ALL;
SELECT tic, date_trunc('hour', ts) + INTERVAL 1 HOUR AS t, sum(size) AS volume FROM trades GROUP BY ALL;
SELECT tic, ts::DATE + INTERVAL 1 DAY AS t, count(*) AS trades FROM trades GROUP BY ALL;
SELECT tic, ts, sum(size) OVER (PARTITION BY tic, ts::DATE ORDER BY ts) AS so_far FROM trades;
SELECT tic, ts, count(*) OVER (PARTITION BY tic ORDER BY ts RANGE INTERVAL '36 hours' PRECEDING) AS velocity FROM
  trades;
SELECT tic, ts, count(DISTINCT size) OVER (PARTITION BY tic ORDER BY ts RANGE INTERVAL '7 days' PRECEDING) AS sizes
  FROM trades;
SELECT tic, ts, epoch(ts - lag(ts) OVER (PARTITION BY tic ORDER BY ts)) AS pause FROM trades;
WITH g AS (SELECT *, ts - lag(ts) OVER (PARTITION BY tic ORDER BY ts) > INTERVAL 1 DAY AS is_new FROM trades) SELECT
  tic, ts, count_if(is_new) OVER (PARTITION BY tic ORDER BY ts) AS session FROM g;
SELECT r.tic, ts, close AS previous_close FROM trades r ASOF LEFT JOIN prices p USING (tic);
SELECT r.tic, ts, close FROM trades r LEFT JOIN prices p ON r.tic = p.tic AND date = ts::DATE - 1;
SELECT r.tic, ts, close FROM trades r JOIN prices p ON r.tic = p.tic AND date = add_business_days(ts, -1);
SELECT r.tic, ts, size / usual AS share FROM trades r ASOF JOIN (SELECT tic, date, avg(volume) OVER (PARTITION BY tic
  ORDER BY date ROWS 4 PRECEDING) AS usual FROM prices) p USING (tic);
WITH d AS (SELECT tic, ts::DATE AS day, sum(size) AS total FROM trades GROUP BY ALL) SELECT r.tic, ts, total FROM
  trades r LEFT JOIN d ON r.tic = d.tic AND day = ts::DATE - 1;
WITH d AS (SELECT tic, ts::DATE AS day, sum(size) AS total FROM trades GROUP BY ALL) SELECT p.tic, date, total FROM
  prices p LEFT JOIN d ON p.tic = d.tic AND day < date;
WITH b AS (SELECT tic, time_bucket(INTERVAL '12 hours', ts) AS bar, avg(size) AS mean FROM trades GROUP BY ALL) SELECT
  r.tic, ts, mean FROM trades r ASOF LEFT JOIN b ON r.tic = b.tic AND ts >= bar + INTERVAL '12 hours';
WITH b AS (SELECT tic, date_trunc('day', ts) AS bar, avg(size) AS mean FROM trades GROUP BY ALL) SELECT r.tic, ts,
  mean FROM trades r JOIN b ON r.tic = b.tic AND bar < date_trunc('day', ts);
SELECT a.tic, a.ts, b.size AS other FROM trades a ASOF JOIN trades b ON a.ts > b.ts AND b.tic = 'A';
SELECT a.tic, a.ts, b.size FROM trades a ASOF LEFT JOIN trades b ON a.tic = b.tic AND a.ts - INTERVAL '30 hours' >=
  b.ts;
SELECT a.tic, a.ts, sum(b.size) AS flow FROM trades a LEFT JOIN trades b ON a.tic = b.tic AND b.ts >= a.ts - INTERVAL
  2 DAY AND b.ts < a.ts GROUP BY a.tic, a.ts;
SELECT a.tic, a.ts, count(*) AS near FROM trades a JOIN trades b ON a.tic = b.tic AND a.ts - b.ts BETWEEN INTERVAL
  '0 hours' AND INTERVAL '48 hours' GROUP BY ALL;
SELECT a.tic, a.ts, count(*) AS near FROM trades a JOIN trades b ON a.tic = b.tic AND epoch(a.ts) - epoch(b.ts)
  BETWEEN 0 AND 90000 GROUP BY ALL;
SELECT tic, ts, (SELECT max(size) FROM trades b WHERE b.tic = a.tic AND b.ts < a.ts) AS record FROM trades a;
SELECT a.tic, a.ts, day, week FROM trades a, LATERAL (SELECT count(*) FILTER (b.ts > a.ts - INTERVAL 1 DAY) AS day,
  count(*) AS week FROM trades b WHERE b.tic = a.tic AND b.ts > a.ts - INTERVAL 7 DAY AND b.ts <= a.ts);
SELECT a.tic, a.ts, b.size FROM trades a LEFT JOIN LATERAL (SELECT size FROM trades b WHERE b.tic = a.tic AND b.ts <
  a.ts ORDER BY b.ts DESC, size LIMIT 3) b ON true;
SELECT tic, ts, size FROM trades WHERE ts::TIME BETWEEN TIME '09:30' AND TIME '16:00';
SELECT tic, ts FROM trades QUALIFY row_number() OVER (PARTITION BY tic, ts::DATE ORDER BY ts) = 1;
SELECT DISTINCT tic, ts, size FROM trades;
SELECT y.tic, y.ts, tone FROM york y ASOF LEFT JOIN news n USING (tic);
SELECT y.tic, y.ts, k.size AS overnight FROM york y ASOF LEFT JOIN tokyo k USING (tic);
SELECT tic, at, avg(tone) OVER (PARTITION BY tic ORDER BY at RANGE INTERVAL '7 days' PRECEDING) AS mood FROM news;
SELECT tic, at, (SELECT count(*) FROM news m WHERE m.at BETWEEN n.at - INTERVAL 3 DAY AND n.at) AS attention FROM news
  n;

-- Putting sources together
SELECT date AS t, 'price' AS kind, close AS value FROM prices UNION ALL SELECT filed, 'filing', eps FROM filings;
WITH e AS (SELECT tic, date, close, NULL AS eps FROM prices UNION ALL SELECT tic, filed, NULL, eps FROM filings)
  SELECT tic, date AS t, last_value(eps IGNORE NULLS) OVER (PARTITION BY tic ORDER BY date) AS eps FROM e;
SELECT date AS t FROM prices UNION SELECT filed FROM filings;
SELECT date AS t FROM prices EXCEPT SELECT filed FROM filings;
SELECT date AS t, a.close, b.close FROM (FROM prices WHERE tic = 'A') a FULL JOIN (FROM prices WHERE tic = 'B') b
  USING (date);
SELECT greatest(date, filed) AS t, close, eps FROM prices p JOIN filings f ON p.tic = f.tic AND date = period WHERE
  filed IS NOT NULL;
SELECT greatest(a.filed, b.filed) AS t, a.eps - b.eps AS growth FROM filings a JOIN filings b ON a.tic = b.tic AND
  a.period = b.period + 7 WHERE a.filed IS NOT NULL AND b.filed IS NOT NULL;
SELECT greatest(a.filed, b.filed) AS t, a.eps + b.eps AS both FROM filings a JOIN filings b ON a.period = b.period AND
  a.tic = 'A' AND b.tic = 'C' WHERE a.filed <= b.filed;
SELECT tic, date, CASE WHEN close > mean THEN 1 ELSE -1 END AS position FROM prices JOIN means USING (tic, date);
SELECT p.tic, date, coalesce(eps, median(eps) OVER (PARTITION BY date)) AS imputed FROM prices p ASOF LEFT JOIN
  filings f USING (tic);
SELECT tic, date, avg(close) OVER (PARTITION BY sector ORDER BY date RANGE BETWEEN UNBOUNDED PRECEDING AND INTERVAL 1
  DAY PRECEDING) AS encoded FROM prices JOIN sectors USING (tic);
SELECT p.tic, date, close / (SELECT product(1 + eps / 1000) FROM filings f WHERE f.tic = p.tic AND filed <= date) AS
  adjusted FROM prices p;
SELECT p.tic, p.date, q.close AS month_ago FROM prices p ASOF LEFT JOIN prices q ON p.tic = q.tic AND
  add_months(p.date, -1) >= q.date;
SELECT p.tic, p.date, p.close / q.close AS since_filing FROM prices p ASOF JOIN filings f USING (tic) ASOF JOIN prices
  q ON p.tic = q.tic AND f.filed >= q.date;
SELECT p.tic, date, n.days, q FROM prices p, unnest([1, 5]) n(days), LATERAL (SELECT avg(close) AS q FROM prices e
  WHERE e.tic = p.tic AND e.date <= p.date AND e.date > p.date - n.days);
SELECT tic, date, eps FROM prices JOIN filings FOR SYSTEM_TIME AS OF DATE '2024-02-01' USING (tic) WHERE date >=
  '2024-02-01';
WITH fit AS (SELECT avg(close) AS mean, stddev(close) AS spread FROM prices WHERE date < '2024-02-10') SELECT tic,
  date, (close - mean) / spread AS z FROM prices, fit WHERE date >= '2024-02-10';
SELECT tic, date, hash(tic) % 5 AS fold FROM prices ORDER BY date, tic, close LIMIT 100;

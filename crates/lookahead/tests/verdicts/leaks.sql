-- the set of rows: this join | p.tic = f.tic
SELECT date, eps FROM prices p JOIN filings f ON p.tic = f.tic;
-- the set of rows: this join | filings
SELECT date, eps FROM prices p, filings WHERE volume < 50;
-- the set of rows and "n": this join | p.tic = f.tic AND f.period <= date
SELECT date, count(eps) AS n FROM prices p JOIN filings f ON p.tic = f.tic AND f.period <= date GROUP BY date;
-- the set of rows and "eps": this join | p.tic = f.tic AND eps > 150
SELECT date, eps FROM prices p LEFT JOIN filings f ON p.tic = f.tic AND eps > 150 WHERE filed <= date OR filed IS NULL;
-- the set of rows: this join | f.filed <= date OR eps > 150
SELECT date, eps FROM prices p JOIN filings f ON f.filed <= date OR eps > 150;
-- the set of rows: this join | filed = date
SELECT date, eps FROM prices JOIN lagged ON filed = date;
-- the set of rows: this join | r.tic = f.tic AND filed <= ts
SELECT ts, eps FROM trades r JOIN filings f ON r.tic = f.tic AND filed <= ts;
-- the set of rows: this join | k.ts = y.ts
SELECT k.ts, y.size FROM tokyo k JOIN york y ON k.ts = y.ts;
-- the set of rows: this join | b.step = a.step - 2
SELECT a.step, b.y FROM steps a JOIN slow b ON b.step = a.step - 2;
-- the set of rows: this join | f.tic = p.tic AND filed = date + 1
SELECT p.* FROM prices p ANTI JOIN filings f ON f.tic = p.tic AND filed = date + 1;
-- the set of rows: this join | filings f
SELECT greatest(date, filed) AS t FROM prices p JOIN filings f USING (tic) WHERE volume < 99;
-- "eps": this as-of join goes by f.period | p.tic = f.tic AND date >= period
SELECT date, eps FROM prices p ASOF LEFT JOIN filings f ON p.tic = f.tic AND date >= period;
-- "eps": this as-of join looks forward | nearest(date, filed)
SELECT date, eps FROM prices ASOF LEFT JOIN filings ON nearest(date, filed);
-- "eps": this as-of join can take | date + 1 >= filed
SELECT date, eps FROM prices ASOF LEFT JOIN filings ON date + 1 >= filed;
-- "eps": this as-of join can take | last_day(date) >= filed
SELECT date, lag(eps) OVER (ORDER BY date) AS eps FROM prices ASOF LEFT JOIN filings ON last_day(date) >= filed;
-- "eps": this as-of join can take | CAST(ts AS DATE) >= filed
SELECT ts, eps FROM trades ASOF LEFT JOIN filings ON CAST(ts AS DATE) >= filed;
-- the set of rows: this as-of join looks forward | date < filed
SELECT date, eps AS label FROM prices ASOF JOIN filings ON date < filed;
-- "x": lead(close) OVER w reaches forward | lead(close) OVER w
SELECT date, lead(close) OVER w AS x FROM prices WINDOW w AS (ORDER BY date);
-- "x": lag(close, -1) | lag(close, -1) OVER (ORDER BY date)
SELECT date, lag(close, -1) OVER (ORDER BY date) AS x FROM prices;
-- "x": count(*) OVER () sees its whole partition | count(*) OVER ()
SELECT date, count(*) OVER () AS x FROM prices;
-- "x": overall(close) sees its whole partition | overall(close)
SELECT date, overall(close) AS x FROM prices;
-- "x": row_number() OVER (PARTITION BY tic) has no order | row_number() OVER (PARTITION BY tic)
SELECT date, row_number() OVER (PARTITION BY tic) AS x FROM prices;
-- "x": lag(eps) OVER (ORDER BY period) is ordered by filings.period | lag(eps) OVER (ORDER BY period)
SELECT filed, lag(eps) OVER (ORDER BY period) AS x FROM filings;
-- "x": sum(close) OVER (ORDER BY tic, date) is ordered by | sum(close) OVER (ORDER BY tic, date)
SELECT date, sum(close) OVER (ORDER BY tic, date) AS x FROM prices;
-- "x": sum(close) OVER (ORDER BY date DESC) is in falling order | sum(close) OVER (ORDER BY date DESC)
SELECT date, sum(close) OVER (ORDER BY date DESC) AS x FROM prices;
-- "x": sum(close) OVER (ORDER BY date NULLS FIRST) begins with | sum(close) OVER (ORDER BY date NULLS FIRST)
SELECT date, sum(close) OVER (ORDER BY date NULLS FIRST) AS x FROM prices;
-- "x": cume_dist() | cume_dist() OVER (ORDER BY date)
SELECT date, cume_dist() OVER (ORDER BY date) AS x FROM prices;
-- "x": sum(close) | sum(close) OVER (ORDER BY date_trunc('week', date))
SELECT date, sum(close) OVER (ORDER BY date_trunc('week', date)) AS x FROM prices;
-- "x": lead(close) | lead(close) OVER (PARTITION BY tic ORDER BY date)
SELECT date, lag(tic) OVER (ORDER BY date) AS x FROM (FROM prices ORDER BY lead(close) OVER (PARTITION BY tic ORDER BY date));
-- the set of rows: lead(close) | lead(close) OVER (PARTITION BY tic ORDER BY date)
SELECT * FROM (SELECT date, lead(close) OVER (PARTITION BY tic ORDER BY date) AS label FROM prices) WHERE label IS NOT NULL;
-- "x": lead(close) | lead(close) OVER (ORDER BY date)
SELECT date, lead(close) OVER (ORDER BY date) AS label, label > 0 AS x FROM prices;
-- "x": max(close) is taken over the whole table | max(close)
SELECT date, close / top AS x FROM prices, (SELECT max(close) AS top FROM prices);
-- the set of rows and "x": a group by prices.tic | avg(close)
SELECT date, x FROM prices JOIN (SELECT tic, avg(close) AS x FROM prices GROUP BY tic) USING (tic);
-- the set of rows and "x": a group by date_trunc | sum(close)
SELECT date_trunc('month', date) AS t, sum(close) AS x FROM prices GROUP BY ALL;
-- the set of rows and "x": a group by | sum(size)
SELECT CAST(ts AS DATE) AS t, sum(size) AS x FROM trades GROUP BY ALL;
-- the set of rows and "x": a group by | sum(close)
SELECT time_bucket(INTERVAL '1 week', date) + 3 AS t, sum(close) AS x FROM prices GROUP BY ALL;
-- the set of rows and "t": a group by prices.tic | max(date)
SELECT tic, max(date) AS t FROM prices GROUP BY tic;
-- "x": a group by filings.tic, filings.period | last(eps ORDER BY filed)
SELECT min(filed) AS t, last(eps ORDER BY filed) AS x FROM filings GROUP BY tic, period;
-- the set of rows: a row of this DISTINCT | SELECT DISTINCT tic FROM filings WHERE eps > 190
SELECT date FROM prices JOIN (SELECT DISTINCT tic FROM filings WHERE eps > 190) USING (tic);
-- the set of rows: SELECT DISTINCT ON | SELECT DISTINCT ON (tic, period) * FROM filings
SELECT DISTINCT ON (tic, period) * FROM filings
ORDER BY tic, period, filed DESC;
-- the set of rows: this subquery | SELECT tic FROM prices WHERE date > '2024-03-10'
SELECT * FROM prices WHERE tic IN (SELECT tic FROM prices WHERE date > '2024-03-10');
-- the set of rows: this subquery | SELECT 1 FROM prices q WHERE q.tic = p.tic AND q.date > p.date
SELECT * FROM prices p WHERE EXISTS (SELECT 1 FROM prices q WHERE q.tic = p.tic AND q.date > p.date);
-- the set of rows: this subquery | SELECT filed FROM filings
SELECT * FROM prices WHERE date NOT IN (SELECT filed FROM filings);
-- the set of rows: this subquery | SELECT close FROM prices
SELECT * FROM prices WHERE close + 20 > ALL (SELECT close FROM prices);
-- the set of rows: this snapshot | FOR SYSTEM_TIME AS OF DATE '2024-03-10'
SELECT date, eps FROM prices JOIN filings FOR SYSTEM_TIME AS OF DATE '2024-03-10' USING (tic) WHERE volume < 99;
-- the set of rows: this snapshot | FOR SYSTEM_TIME AS OF '2024-03-10'
FROM filings FOR SYSTEM_TIME AS OF '2024-03-10';
-- the set of rows: LIMIT 10 | LIMIT 10
FROM prices LIMIT 10;
-- the set of rows: LIMIT 10 | LIMIT 10
FROM prices ORDER BY date DESC LIMIT 10;
-- the set of rows: a row of filings is known at filed | filings
SELECT period AS t, eps FROM filings;
-- the set of rows: a row of lagged is not usable until filed + INTERVAL '5 days' | lagged
FROM lagged;
-- the set of rows: a row of filings | filings
SELECT tic, date FROM prices UNION ALL SELECT tic, period FROM filings;
-- the set of rows: a row's position | filings
SELECT date, eps FROM prices POSITIONAL JOIN filings;
-- the set of rows: the shape of the query | period
PIVOT filings ON period USING sum(eps), count(*) GROUP BY filed;
-- the set of rows: the shape of the query | SELECT count(*) // 50 FROM prices
SELECT date FROM prices, range((SELECT count(*) // 50 FROM prices));
-- the set of rows: a recursive query | SELECT date FROM prices, n
WITH RECURSIVE n AS (SELECT eps AS i FROM filings WHERE eps > 190 UNION ALL SELECT i // 2 FROM n WHERE i > 99) SELECT date FROM prices, n;
-- the set of rows and "eps": ' | '@/filings.csv'
SELECT date, eps FROM prices p ASOF JOIN '@/filings.csv' f ON date >= filed;
-- "x": random() depends on chance | random()
SELECT date, random() AS x FROM prices;
-- "x": now() depends on chance or on the clock | now()
SELECT date, now() AS x FROM prices;
-- "total" | FOR SYSTEM_TIME AS OF p.date + 3
SELECT date, (SELECT sum(eps) FROM filings FOR SYSTEM_TIME AS OF p.date + 3 WHERE tic = p.tic) AS total FROM prices p;
-- "total": this subquery | sum(eps)
SELECT date, (SELECT sum(eps) FROM filings WHERE tic = p.tic AND period BETWEEN p.date - 30 AND p.date) AS total FROM prices p;
-- "total": this snapshot | FOR
SELECT date, total FROM prices p, recent(p.tic, last_day(p.date));
-- the set of rows: this join | date - filed BETWEEN -3 AND 9
SELECT date, eps FROM prices p JOIN filings f ON date - filed BETWEEN -3 AND 9;
-- "mean" | month = date_trunc('month', date)
SELECT date, mean FROM prices LEFT JOIN (SELECT date_trunc('month', date) AS month, avg(close) AS mean FROM prices GROUP BY ALL)
ON month = date_trunc('month', date);
-- the set of rows | lead(filed) OVER (PARTITION BY tic ORDER BY filed)
SELECT date, eps FROM prices p JOIN (SELECT *, lead(filed) OVER (PARTITION BY tic ORDER BY filed) AS until FROM filings) f ON p.tic = f.tic AND date >= filed AND date < until;
-- the set of rows | lead(filed) OVER (PARTITION BY tic ORDER BY filed)
SELECT date, eps FROM prices p JOIN (SELECT *, lead(filed) OVER (PARTITION BY tic ORDER BY filed) AS until FROM filings) f ON p.tic = f.tic AND date >= filed AND date < coalesce(until - 3, DATE '9999-12-31');
-- "x": min(close) OVER (PARTITION BY tic) sees its whole partition | min(close) OVER (PARTITION BY tic)
SELECT date, -min(close) OVER (PARTITION BY tic) AS x FROM (SELECT tic, date, -close AS close FROM prices);
-- "x": fill(nullif(volume % 2, 0) * close) OVER (ORDER BY date) reaches forward | fill(nullif(volume % 2, 0) * close) OVER (ORDER BY date)
SELECT date, fill(nullif(volume % 2, 0) * close) OVER (ORDER BY date) AS x FROM prices WHERE tic = 'A';
-- the set of rows | lead(filed, 1, DATE '9999-12-31') OVER (PARTITION BY tic ORDER BY filed)
SELECT date, eps FROM prices p JOIN (SELECT *, lead(filed, 1, DATE '9999-12-31') OVER (PARTITION BY tic ORDER BY filed) AS until FROM filings) f ON p.tic = f.tic AND date BETWEEN filed AND until - 2;

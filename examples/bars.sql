CREATE SOURCE trades FROM 'examples/trades.csv' WITH (known = 'ts', max_diff = '5s');

SELECT window_end, sym, max(price) AS high, sum(size) AS volume
FROM tumble(source => TABLE(trades), time_field => DESCRIPTOR(ts), window_length => INTERVAL '1 minute')
GROUP BY ALL;

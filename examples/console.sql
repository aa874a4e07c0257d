-- Something to look at in each page of the console.
CREATE SOURCE prices FROM 'examples/prices.csv' WITH (key = 'tic', known = 'date');
CREATE SOURCE filings FROM 'examples/filings.csv' WITH (key = 'tic', known = 'filed', event = 'period');

CREATE TABLE clicks WITH (time = 'ts') AS
SELECT now()::TIMESTAMP - i * INTERVAL '1 minute' AS ts, i % 50 AS ad FROM range(12000);

CREATE TABLE closes (tic TEXT, date DATE, close DOUBLE);
CREATE PIPELINE load_closes AS INSERT INTO closes FROM 'examples/prices.csv';

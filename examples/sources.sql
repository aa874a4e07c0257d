CREATE SOURCE prices  FROM 'examples/prices.csv'  WITH (key = 'tic', known = 'date');
CREATE SOURCE filings FROM 'examples/filings.csv' WITH (key = 'tic', known = 'filed', event = 'period');

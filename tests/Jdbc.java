// What a Java program and a schema browser ask through the JDBC driver. Run by test_jdbc.py.

import java.math.BigDecimal;
import java.sql.*;
import java.time.LocalDateTime;
import java.util.*;

public class Jdbc {
    static void print(String what, ResultSet rows, String... columns) throws SQLException {
        List<String> cells = new ArrayList<>();
        while (rows.next()) {
            for (String column : columns) cells.add(rows.getString(column));
        }
        System.out.println(what + ": " + String.join(" ", cells));
    }

    public static void main(String[] arguments) throws Exception {
        try (Connection db = DriverManager.getConnection(arguments[0], "ana", "")) {
            db.createStatement().execute("CREATE TABLE ads (id INT NOT NULL, name TEXT, cost DECIMAL(9, 2), ts TIMESTAMP)");
            PreparedStatement insert = db.prepareStatement("INSERT INTO ads VALUES (?, ?, ?, ?)");
            for (int id = 0; id < 8; id++) {
                insert.setInt(1, id);
                insert.setString(2, id == 7 ? null : "it's " + id);
                insert.setBigDecimal(3, BigDecimal.valueOf(125L * id, 2));
                insert.setTimestamp(4, Timestamp.valueOf(LocalDateTime.of(2024, 6, 1 + id, 9, 30)));
                insert.addBatch();
            }
            System.out.println("inserted: " + Arrays.stream(insert.executeBatch()).sum());

            // From the fifth use, the driver names the statement and asks for binary values.
            PreparedStatement select = db.prepareStatement("SELECT cost, ts, id / 2 FROM ads WHERE id = ? AND ts > ?");
            for (int id = 0; id < 8; id++) {
                select.setLong(1, id);
                select.setObject(2, LocalDateTime.of(2024, 1, 1, 0, 0));
                ResultSet row = select.executeQuery();
                row.next();
                if (id % 7 == 0) {
                    System.out.println("row: " + row.getBigDecimal(1) + " " + row.getObject(2, LocalDateTime.class) + " " + row.getDouble(3));
                }
            }

            db.setAutoCommit(false);
            Statement paged = db.createStatement();
            paged.setFetchSize(3);
            print("paged", paged.executeQuery("SELECT id FROM ads"), "id");
            db.commit();
            db.setAutoCommit(true);

            for (String sql : List.of("SELECT nope FROM ads", "SELECT max(i % 7) FROM range(1000000000000)")) {
                try (Statement failing = db.createStatement()) {
                    failing.setQueryTimeout(1);
                    failing.execute(sql);
                } catch (SQLException error) {
                    System.out.println("error: " + error.getSQLState());
                }
            }

            db.createStatement().execute("CREATE INDEX by_name ON ads USING inverted (name)");
            DatabaseMetaData about = db.getMetaData();
            print("catalogs", about.getCatalogs(), "TABLE_CAT");
            print("schemas", about.getSchemas(null, "p%c"), "TABLE_SCHEM");
            print("tables", about.getTables(null, "public", "%", new String[] {"TABLE"}), "TABLE_NAME");
            print("columns", about.getColumns(null, "public", "ads", "%"), "COLUMN_NAME", "TYPE_NAME", "IS_NULLABLE");
            print("keys", about.getPrimaryKeys(null, "public", "ads"), "COLUMN_NAME");
            print("references", about.getImportedKeys(null, "public", "ads"), "FKCOLUMN_NAME");
            print("indexes", about.getIndexInfo(null, "public", "ads", false, true), "INDEX_NAME", "COLUMN_NAME");
            print("identifier", about.getBestRowIdentifier(null, "public", "ads", 0, true), "COLUMN_NAME");
            db.createStatement().execute("CREATE FUNCTION twice(x) AS 2 * x");
            print("functions", about.getFunctions(null, "public", "%"), "FUNCTION_NAME");
            print("procedures", about.getProcedures(null, "public", "%"), "PROCEDURE_NAME");
            print("types", about.getUDTs(null, "public", "%", null), "TYPE_NAME");
            System.out.println("type names: " + about.getTypeInfo().next());
            ResultSet list = db.createStatement().executeQuery("SELECT [1, 2], cost FROM ads");
            list.next();
            System.out.println("list: " + Arrays.toString((Object[]) list.getArray(1).getArray()) + " " + list.getMetaData().getColumnTypeName(2));
        }
    }
}

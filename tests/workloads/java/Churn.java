// Generates classes that differ only in a name or a line number, and so reuse each other's memory.

import static java.nio.charset.StandardCharsets.ISO_8859_1;

import java.io.IOException;

public class Churn extends ClassLoader {
    static final int GENERATIONS = 24;

    static native void replace(Class<?> old, byte[] bytes);

    static String readTemplate() throws IOException {
        return new String(Churn.class.getResourceAsStream("GeneratedClass00.class").readAllBytes(), ISO_8859_1);
    }

    // Patches each single-entry LineNumberTable, matched by its length, entry count and start_pc.
    static String replaceLine(String code, int line) {
        String table = "\0\0\0\6\0\1\0\0\0";
        return code.replaceAll("(?s)" + table + ".", table + (char) line);
    }

    // Each generation changes one of the class name, method name, source file and line number.
    static void unload(long millis) throws Exception {
        String code = readTemplate();
        for (int i = 0; i < GENERATIONS; i++) {
            String[] names = {"Class\\d\\d(?!\\.)", "work\\d\\d", "Class\\d\\d(?=\\.)"};
            String name = (i % 4 == 1 ? "work" : "Class") + (10 + i);
            code = i % 4 == 3 ? replaceLine(code, 100 + i) : code.replaceAll(names[i % 4], name);
            Oracle.runInThread("unloaded " + i, millis, createInstance(code));
            System.gc();
        }
    }

    static void redefine(long millis) throws Exception {
        Runnable generated = createInstance(readTemplate());
        for (int i = 0; i < GENERATIONS; i++) {
            replace(generated.getClass(), replaceLine(readTemplate(), 100 + i).getBytes(ISO_8859_1));
            Oracle.runInThread("redefined " + i, millis, generated);
            System.gc();
        }
    }

    static Runnable createInstance(String code) throws ReflectiveOperationException {
        Class<?> generated = new Churn().defineClass(null, code.getBytes(ISO_8859_1), 0, code.length());
        return (Runnable) generated.getConstructor().newInstance();
    }
}

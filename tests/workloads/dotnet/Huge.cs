// The test replaces each filler comment with thousands of statements.
static class Huge
{
    static int Run(int n, bool runsTail)
    {
        /* filler */
        for (int i = 0; i < 500; i++)
            Oracle.Spin();
        if (runsTail)
        {
            /* filler */
        }
        return n;
    }

    static void Main()
    {
        Oracle.Spin(); // so that nothing is compiled after Run
        Run(1, false);
    }
}
